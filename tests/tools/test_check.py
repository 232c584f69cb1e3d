import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from dcaffe.tools.check import check_file
from tests.prototxt import conv, data_layer, dense, inputs, layer, make_net

LOSS = layer("SoftmaxWithLoss", "y label", "loss")
SOLVER = 'net: "net.prototxt"\nbase_lr: 0.1\nlr_policy: "fixed"\n'


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def data(tmp_path):
    return data_layer(tmp_path, np.zeros((10, 3, 8, 8), np.uint8), batch=2)


def check(net, solver=None, **options):
    Path("net.prototxt").write_text(net)
    if solver is not None:
        Path("solver.prototxt").write_text(solver)
    return check_file("net.prototxt" if solver is None else "solver.prototxt", **options)


def assert_found(findings, *patterns):
    assert len(findings) == len(patterns), findings
    for finding, pattern in zip(findings, patterns, strict=True):
        assert re.search(pattern, finding), findings


def rows(table):
    return {cells[0]: cells[1:] for cells in (re.split(r"  +", line) for line in table.splitlines())}


def test_the_table_has_shapes_parameters_flops_and_memory():
    net = (
        inputs(x=(2, 3, 8, 8)) + conv("x", "c", 4) + layer("ReLU", "c", "c", name="relu") + dense("c", "y", 5)
    )
    report = check(net)
    assert not report.problems and not report.warnings
    table = rows(report.tables[0])
    assert table["c"] == ["Convolution", "2 x 4 x 8 x 8", "112", "27.65 k", "2.00 KiB"]  # 2 * 512 * 27
    assert table["relu"] == ["ReLU", "2 x 4 x 8 x 8", "512"]
    assert table["y"] == ["InnerProduct", "2 x 5", "1,285", "5.12 k", "40 B"]
    assert table["Total"] == ["1,397", "33.28 k", "3.54 KiB"]


def test_a_global_batch_is_shared_out_as_in_training(data):
    report = check(data + dense("x", "y", 3) + LOSS, SOLVER + "global_batch: 3")
    assert not report.problems
    assert rows(report.tables[0])["y"][1] == "1 x 3"
    report = check(inputs(x=(2, 3)) + dense("x", "y", 3), SOLVER + "global_batch: 3")
    assert_found(report.problems, r"solver.prototxt:4: a global batch needs training data")


def test_every_faulty_layer_is_reported_once_and_sound_ones_are_not(data):
    net = (
        data
        + layer("Relu", "x", "x", name="relu")
        + conv("x", "a", 4, "kernel_size: 9")
        + conv("a", "b", 10, "kernel_size: 3 group: 5")  # whether 5 divides the channels cannot be known
        + layer("Pooling", "b", "p")
        + dense("p", "f", 3).replace("gaussian", "gausian")
        + dense("ff", "g", 3)
        + dense("ff", "y", 3, "include { phase: TRAIN } exclude { phase: TEST }").replace(
            "include { phase: TRAIN }", "include { }"
        )
        + LOSS
    )
    report = check(net, SOLVER + "test_iter: 5 test_interval: 1")
    assert_found(
        sorted(report.problems),
        r'^net.prototxt:2: layer "relu": unknown type "Relu". Did you mean "ReLU"',
        r'^net.prototxt:3: layer "a": its kernel of 9 x 9 does not fit',
        r'^net.prototxt:5: layer "p": pooling_param needs a kernel_size',
        r'^net.prototxt:6: layer "f": unknown filler "gausian"',
        r'^net.prototxt:7: layer "g": no earlier layer has a top "ff"',
        r'^net.prototxt:8: layer "y": give include rules or exclude rules',
    )
    assert not report.warnings
    assert rows(report.tables[0])["relu"][1] == "2 x 3 x 8 x 8"
    assert rows(report.tables[0])["b"][1] == "?"


def test_a_missing_database_is_one_problem_and_its_crop_gives_the_shapes():
    source = 'data_param { source: "nowhere" batch_size: 4 }'
    rest = conv("x", "c", 4) + dense("c", "y", 3) + LOSS
    report = check(layer("Data", "", "x label", source) + rest, SOLVER)
    assert_found(report.problems, r"net.prototxt:1: .* nowhere: no such database")
    report = check(layer("Data", "", "x label", source + " transform_param { crop_size: 6 }") + rest, SOLVER)
    assert_found(report.problems, "no such database")
    assert_found(report.warnings, "as if it gave 4 x 3 x 6 x 6")
    assert rows(report.tables[0])["c"][1] == "4 x 4 x 6 x 6"


def test_a_missing_mean_does_not_hide_a_missing_database():
    settings = 'data_param { source: "nowhere" batch_size: 4 } transform_param { mean_file: "mean" }'
    report = check(layer("Data", "", "x", settings))
    assert_found(report.problems, "mean: no such file", "nowhere: no such database")


def test_images_missing_beyond_the_first_batch_are_found():
    import cv2

    cv2.imwrite("a.png", np.zeros((4, 4, 3), np.uint8))
    Path("list.txt").write_text("a.png 0\na.png 1\nb.png 0\nc.png 1\n")
    report = check(layer("ImageData", "", "x label", 'image_data_param { source: "list.txt" }'))
    assert_found(report.problems, r"list.txt:3: b.png: no such file .2 of the 4 images")


def test_labels_are_held_to_the_number_of_classes(data):
    one_class = data + dense("x", "y", 1)
    assert_found(check(one_class + LOSS).problems, 'layer "loss": label 1 is out of range')
    assert not check(one_class + LOSS.replace("top:", "loss_param { ignore_label: 1 } top:")).problems
    assert not check(
        one_class + layer("Accuracy", "y label", "a", "accuracy_param { ignore_label: 1 }")
    ).problems
    assert not check(one_class + layer("Power", "label", "label", "power_param { scale: 0 }") + LOSS).problems


def test_all_slips_of_the_pen_are_reported():
    net = (
        inputs(x=(1, 2))
        + dense("x", "a", 2).replace("num_output", "num_ouput")
        + 'layer {\n  type: "ReLU"\n  relu_parm {\n  }\n}\n'
        + dense("a", "b", 2).replace('"a"', "\u201ca\u201d")
    )
    assert_found(
        check(net).problems, ':2: unknown field "num_ouput"', ':5: .*"relu_parm"', ":8: .*curly quote"
    )
    assert_found(check(inputs(x=(1, 2))[:-2] + "\n" + dense("x", "a", 2) * 2).problems, '"}" missing')
    assert_found(
        check("", "bse_lr: 1\nmax_iter: 1.5\n").problems, ':1: .*"bse_lr"', ":2: expected a whole number"
    )


def test_every_fault_in_a_solvers_settings_has_its_line(data):
    Path("taken").touch()
    settings = [
        'net: "net.prototxt"',
        "test_iter: 5",
        "test_interval: 0",
        "iter_size: 0",
        'regularization_type: "L3"',
        'lr_policy: "stp"',
        'type: "RMSProp"',
        "momentum: 0.9",
        "rms_decay: 2",
        'snapshot_prefix: "taken/run/"',
        'weights: "gone.caffemodel"',
    ]
    report = check(data + dense("x", "y", 3) + LOSS, "\n".join(settings))
    assert [int(problem.split(":")[1]) for problem in report.problems] == [3, 4, 5, 6, 8, 9, 10, 11]
    assert_found(report.warnings, "^solver.prototxt: base_lr is missing")


def test_a_net_that_is_missing_or_inline_is_placed_in_the_solver():
    assert_found(
        check("", SOLVER.replace("net.", "gone.")).problems, "^solver.prototxt:1: gone.prototxt: no such"
    )
    inline = f'lr_policy: "fixed"\nnet_param {{\n{inputs(x=(1, 2))}{dense("x", "y", 0)}}}'
    assert_found(check("", inline).problems, '^solver.prototxt:4: layer "y": .*num_output')


def test_the_solvers_warnings_are_included(data):
    zeros = "inner_product_param { num_output: 3 }"
    net = data + layer("InnerProduct", "x", "h", zeros) + layer("InnerProduct", "h", "y", zeros) + LOSS
    report = check(net, SOLVER + "test_iter: 2 test_interval: 1")
    assert not report.problems
    assert_found(report.warnings, "All weights are 0", "^solver.prototxt:4: .*test_iter: 5 covers")
    assert not check(data + dense("x", "h", 3) + dense("h", "y", 3) + LOSS, SOLVER).warnings


def test_every_layer_that_the_weights_do_not_fit_is_named():
    def net(width, last):
        return inputs(x=(1, 2)) + dense("x", "a", width) + dense("a", "b", 2) + dense("b", last, 2)

    make_net(net(3, "c")).save("w.caffemodel")
    report = check(net(4, "new"), weights="w.caffemodel")
    assert_found(report.problems, ':2: layer "a": its blob 0 is 4 x 2', ':3: layer "b": its blob 0 is 2 x 4')
    assert_found(report.warnings, "No weights would be loaded for new")
    assert_found(
        check(inputs(x=(1, 2)) + dense("x", "z", 1), weights="w.caffemodel").problems, "none of its layers"
    )


def test_a_test_net_that_cannot_share_the_weights_is_a_problem():
    def phase(name, width):
        return inputs(x=(1, width)).replace("input_param", f"include {{ phase: {name} }} input_param")

    report = check(phase("TRAIN", 2) + phase("TEST", 3) + dense("x", "y", 2))
    assert [table.split(",")[0] for table in report.tables] == ["Train net", "Test net"]
    assert_found(report.problems, ':3: layer "y": its blobs are 2 x 3 and 2, but those to share')


def test_a_file_of_another_kind_is_a_problem():
    make_net(inputs(x=(1, 2)) + dense("x", "y", 2)).save("w.caffemodel")
    assert_found(check_file("w.caffemodel").problems, "this is a weights file")
    assert_found(check_file("absent").problems, "^absent: no such file")


def test_the_command_writes_nothing_and_its_status_tells(data, tmp_path):
    Path("own.py").write_text(
        "import dcaffe\nclass Fussy(dcaffe.Layer):\n"
        "    def setup(self, bottom, top): assert not self.param_str, 'no settings, please'\n"
    )
    fussy = layer("Python", "y", "", 'python_param { module: "own" layer: "Fussy" }', name="fussy")
    Path("solver.prototxt").write_text(SOLVER + 'solver_mode: GPU snapshot_prefix: "new/run"')

    def run(net):
        Path("net.prototxt").write_text(data + dense("x", "y", 3) + LOSS + net)
        before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
        command = [sys.executable, "-m", "dcaffe_launch", "check", "solver.prototxt"]
        result = subprocess.run(
            command,
            capture_output=True,
            text=True,
            env=os.environ | {"DCAFFE_CACHE": str(tmp_path / "cache")},
        )
        assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before
        return result.returncode, result.stdout.splitlines()

    status, lines = run(fussy)
    assert (status, lines[-1]) == (0, "No problems and no warnings.")
    status, lines = run(fussy.replace("module:", 'param_str: "1" module:'))
    assert (status, lines[-2]) == (
        1,
        'error: net.prototxt:4: layer "fussy": AssertionError: no settings, please',
    )
