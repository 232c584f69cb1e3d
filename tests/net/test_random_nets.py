"""Fusion, in-place layers and shared diffs change nothing: the plain spelling of a net is the reference."""

import numpy as np
import pytest

import dcaffe
from tests.net.random_nets import RandomNet
from tests.prototxt import FORCE, all_weights, conv, dense, inputs, layer, make_net, make_solver
from tests.reference import relative_error

SEEDS = range(40)


def results(recipe, net, run):
    """The losses and the gradients of three batches, one of another size."""
    random, found = np.random.default_rng(0), []
    for batch in (None, 5, None):
        recipe.feed(net, random, batch)
        net.clear_param_diffs()
        run(net)
        found += [[net.loss], all_weights(net, "diff")]
    return np.concatenate(found)


def whole(net):
    net.forward()
    net.backward()


def reference(recipe):
    return results(recipe, make_net(recipe.text(in_place=False)), whole)


@pytest.mark.parametrize("seed", SEEDS)
def test_every_plan_gives_the_plain_gradients(device, seed, monkeypatch):
    recipe = RandomNet(seed)
    expected = reference(recipe)
    monkeypatch.setattr(device, "steps_in_flight", max(device.steps_in_flight, seed % 3))
    for in_place, inspectable in [(True, True), (True, False), (False, False)]:
        net = make_net(recipe.text(in_place), inspectable=inspectable)
        assert relative_error(results(recipe, net, whole), expected) < 1e-5, (in_place, inspectable)


@pytest.mark.parametrize("seed", SEEDS)
def test_partial_passes_add_up_to_whole_ones(device, seed):
    recipe, random = RandomNet(seed), np.random.default_rng(seed)

    def in_pieces(net):
        """The backward pass is cut elsewhere, after the forward pass has run fused there."""
        last = len(net.layers) - 1
        forward_cut, backward_cut = random.integers(last, size=2).tolist()
        loss = net._forward(0, forward_cut) + net._forward(forward_cut + 1, last)
        net._backward(last, backward_cut + 1)
        net._backward(backward_cut, 0)
        net.device.fill(net.runner.plan.loss, loss)

    net = make_net(recipe.text(in_place=True))
    assert relative_error(results(recipe, net, in_pieces), reference(recipe)) < 1e-5


@pytest.mark.parametrize("seed", SEEDS[:10])
def test_a_fused_solver_reaches_the_plain_weights(device, seed):
    recipe, changes = RandomNet(seed), []
    settings = f"base_lr: 0.01 momentum: 0.9 weight_decay: 0.01 iter_size: {1 + seed % 2}"
    for in_place, inspectable in [(False, True), (seed % 2 == 0, False)]:
        solver = make_solver(recipe.text(in_place), settings, inspectable)
        random, before = np.random.default_rng(0), all_weights(solver.net)
        for _ in range(3):
            recipe.feed(solver.net, random)
            solver.step(1)
        changes.append(all_weights(solver.net) - before)
    assert relative_error(*changes) < 1e-4


@pytest.mark.parametrize("window", ["kernel_size: 1 bias_term: false", "kernel_size: 3 pad: 1 group: 2"])
@pytest.mark.parametrize("side", [1, 9], ids=["weights outweigh the top", "top outweighs the weights"])
@pytest.mark.parametrize("inspectable", [True, False])
def test_fixed_statistics_fold_into_a_convolution(device, window, side, inspectable, random):
    def net_with(tops, **options):
        text = inputs(x=(2, 6, side, side)) + conv("x", tops[0], 10, window, name="conv")
        text += layer("BatchNorm", *tops[0:2], name="norm")
        text += layer("Scale", *tops[1:3], "scale_param { bias_term: true }", name="scale")
        return make_net(text + layer("ReLU", *tops[2:4], name="relu"), dcaffe.TEST, **options)

    plain, fused = net_with("abcy"), net_with("yyyy" if inspectable else "abcy", inspectable=inspectable)
    assert len(fused.runner.plan.steps(0, 4)) == 2
    for _ in range(2):  # new weights take effect
        for name in plain.params:
            for ours, theirs in zip(fused.params[name], plain.params[name], strict=True):
                lowest = 0.5 if name == "norm" else -1
                ours.data[...] = theirs.data[...] = random.uniform(lowest, 2, ours.shape)
        x = random.standard_normal(plain.blobs["x"].shape)
        assert relative_error(fused.forward(x=x)["y"], plain.forward(x=x)["y"]) < 1e-5
    if inspectable:
        assert relative_error(fused.forward(end="conv")["y"], plain.blobs["a"].data) < 1e-5


def test_a_partial_pass_elsewhere_leaves_a_folded_convolution_alone(device, random):
    text = inputs(x=(1, 6, 1, 1)) + conv("x", "y", 10) + layer("BatchNorm", "y", "y", name="norm")
    text += layer("LRN", "y", "y", name="hides y") + conv("y", "z", 3) + layer("ReLU", "z", "z", name="relu")
    net, x = make_net(text, dcaffe.TEST), random.standard_normal((1, 6, 1, 1))
    expected = net.forward(x=x, blobs=["y"])["y"].copy()
    net.forward(end="z")
    assert np.array_equal(net.forward(x=x, blobs=["y"])["y"], expected)


@pytest.mark.parametrize("ending", ["Dropout", "ReLU", "loss"])
def test_pooling_and_concat_take_over_the_relus_before_them(device, ending, random):
    def rectified(bottom, top, outputs, settings=""):
        return conv(bottom, top, outputs, settings=settings) + layer("ReLU", top, top, name=f"{top} relu")

    text = inputs(x=(2, 3, 9, 8), label=[2]) + rectified("x", "a", 5)
    text += layer("Pooling", "a", "p", "pooling_param { kernel_size: 3 stride: 2 pad: 1 }")
    text += rectified("p", "b", 11) + rectified("p", "c", 4, "param {} param { lr_mult: 0 }")
    text += rectified("p", "d", 8) + layer("Concat", "b p c d", "y", "loss_weight: 0.5" * (ending == "loss"))
    if ending != "loss":
        text += layer(ending, "y", "y", name="in place") + dense("y", "scores", 3)
        text += layer("SoftmaxWithLoss", "scores label", "loss")
    x, plain, fused = random.standard_normal((2, 3, 9, 8)), make_net(text), make_net(text, inspectable=False)
    kinds = {type(step).__name__ for step in fused.runner.plan.steps(0, len(fused.layers) - 1)}
    assert kinds >= {"PoolingOfRectified", "ConcatOfRectified"}
    for net in (plain, fused) * 2:
        net.forward(x=x, label=[0, 2])
        net.backward()
    assert relative_error(all_weights(fused, "diff"), all_weights(plain, "diff")) < 1e-5


def test_a_layer_with_no_top_may_read_a_rectified_convolution(device, random):
    text = FORCE + inputs(x=(2, 3, 4, 4)) + conv("x", "c", 2) + layer("ReLU", "c", "c", name="relu")
    net = make_net(text + layer("Silence", "c", "", name="silence"), inspectable=False)
    net.forward(x=random.standard_normal((2, 3, 4, 4)))
    assert not net.backward()["x"].any()
