"""The ways into the engine other than a long `dcaffe train`."""

import shutil

from benchmarks.architectures import Builder
from benchmarks.duel import Arena, command, script
from benchmarks.nets import ALL_WORKLOADS, NET_FILE, with_inputs, write_job
from benchmarks.train import DCAFFE
from dcaffe.proto.caffe_pb2 import LayerParameter, NetParameter

_NETS = ("lenet", "alexnet", "googlenet", "mobilenet", "resnet50")


def time_python_steps(arena: Arena) -> None:
    for name in _NETS:
        solver = str(write_job(name, arena.folder, display=0))
        rivals = {"dcaffe": script("step", solver, True), "inspectable=False": script("step", solver, False)}
        arena.duel(f"solver.step(1), {name}", rivals)


def time_forward_passes(arena: Arena) -> None:
    for name in _NETS:
        for batch in (1, 32):
            net = with_inputs(ALL_WORKLOADS[name], batch)
            torch = script("torch_forward", arena.write("with_loss.prototxt", net))
            ours = script("forward", arena.write("deploy.prototxt", _deployed(net)))
            arena.duel(f"net.forward, {name}, batch {batch}", {"dcaffe": ours, "PyTorch": torch})
        scored = str(write_job(name, arena.folder, batch).with_name(NET_FILE))
        arena.duel(
            f"dcaffe test, {name}, batch {batch}", {"dcaffe": script("score", scored), "PyTorch": torch}
        )


def time_new_sizes(arena: Arena) -> None:
    segmenter = ALL_WORKLOADS["fcn"].build()
    del segmenter.layer[-3:]  # the labels and the loss
    for title, net, sides in [
        ("MTCNN's first net", _face_proposals(), (20, 100)),
        ("MTCNN's first net", _face_proposals(), (100, 500)),
        ("FCN", segmenter, (100, 300)),
    ]:
        source = LayerParameter(name="data", type="Input", top=["data"])
        source.input_param.shape.add(dim=[1, 3, sides[0], sides[0]])
        net.layer[0].CopyFrom(source)
        task = "new_sizes", arena.write("sizes.prototxt", net), *sides
        rivals = {"dcaffe": script(*task), "Caffe": arena.in_caffe(*task)}
        arena.duel("{}, a new size from {} to {} each pass".format(title, *sides), rivals)


def time_starts(arena: Arena) -> None:
    """The whole command, with one step."""
    cold = arena.folder / "cold cache"
    for name in ("lenet", "resnet50"):
        train = [*DCAFFE, "train", "--solver", write_job(name, arena.folder, max_iter=1, display=0)]
        arena.duel(f"start and one step, {name}", {"dcaffe": command(train)})
        afresh = command(train, lambda: shutil.rmtree(cold, True), DCAFFE_CACHE=str(cold))
        arena.duel(f"start and one step, {name}, no cached kernels", {"dcaffe": afresh}, rounds=1)


def _deployed(net: NetParameter) -> NetParameter:
    for layer in net.layer:
        if layer.type == "SoftmaxWithLoss":
            layer.type = "Softmax"
            del layer.bottom[1:], layer.loss_weight[:]
    return net


def _face_proposals() -> NetParameter:
    layers = Builder("P-Net")
    for stage, outputs in enumerate((10, 16, 32), start=1):
        layers.conv(f"conv{stage}", outputs, 3, pad=[0])
        layers.in_place("PReLU")
        if stage == 1:
            layers.pool("pool1", "MAX", 2, 2)
    layers.conv("boxes", 4, 1, "conv3")
    layers.conv("scores", 2, 1, "conv3")
    layers.add("Softmax", "faces")
    return layers.net
