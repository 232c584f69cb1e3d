"""Checking a solver or a net, and all that it names."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

from dcaffe.errors import CaffeError
from dcaffe.formats.definition import NetDefinition
from dcaffe.formats.files import FilePath
from dcaffe.formats.prototxt import read_net, read_solver
from dcaffe.net.rules import merged_state
from dcaffe.proto.caffe_pb2 import TEST, TRAIN, NetParameter, NetState, Phase, SolverParameter
from dcaffe.solver.advice import warn_of_pitfalls
from dcaffe.solver.global_batch import share_out_batch
from dcaffe.solver.nets import TRAIN_FIELDS
from dcaffe.tools.check.graph import TolerantGraph
from dcaffe.tools.check.idle_device import IdleDevice
from dcaffe.tools.check.net import CheckedNet
from dcaffe.tools.check.report import Report
from dcaffe.tools.check.settings import check_settings
from dcaffe.tools.check.table import describe_net
from dcaffe.tools.check.text import Prototxt


def check_file(
    path: FilePath,
    weights: FilePath | Sequence[FilePath] = (),
    *,
    phase: int | None = None,
    level: int | None = None,
    stages: Sequence[str] = (),
) -> Report:
    """Find the problems of a solver or a net. Nothing is run, and nothing is written.

    The other arguments mean what they do to `dcaffe train`. `phase` is for a net alone.
    """
    listed = [weights] if isinstance(weights, str | os.PathLike) else weights
    job = _Job([(os.fspath(file), "") for file in listed], NetState(level=level, stage=stages))
    name = os.fspath(path)
    with job.report.taking_warnings(lambda _: name), job.report.catching(), _without_bytecode():
        file = Prototxt(name)
        if file.is_solver:
            job.check_solver(file)
        else:
            job.check_net(name, phase)
    return job.report


class _Job:
    def __init__(self, weights: list[tuple[str, str]], state: NetState) -> None:
        self.report = Report()
        self._weights, self._state = weights, state
        self._device, self._faulty = IdleDevice(), set[str]()

    def check_net(self, path: str, phase: int | None) -> None:
        if (definition := self._read_net(path, "")) is None:
            return
        net = None
        for each in _phases(definition.param) if phase is None else [phase]:
            state = merged_state(TEST, definition.param.state, self._state)
            state.phase = cast(Phase.ValueType, each)
            if net := self._build(definition, state, net):
                net.check_weights(self._weights, must_match=True)
                self._describe(f"{Phase.Name(state.phase).capitalize()} net", definition, net, 1)

    def check_solver(self, file: Prototxt) -> None:
        report = self.report
        try:
            param = read_solver(file.path)
        except CaffeError as error:
            report.problems += file.slips(SolverParameter, error)
            return
        kind = check_settings(param, file, report)
        weights = self._weights or [
            (name, file.where("weights", index))
            for index, entry in enumerate(param.weights)
            for name in filter(None, entry.split(","))
        ]

        net, mains = None, [main for field in TRAIN_FIELDS for main in self._definitions(param, file, field)]
        if main := next(iter(mains), None):
            training, state = main, merged_state(TRAIN, main.param.state, param.train_state, self._state)
            if param.global_batch:
                with report.catching(file.where("global_batch")):
                    training = share_out_batch(param, main, state, ranks=1)  # no rank's batch is larger
            net = self._build(training, state, None)
        if main and net:
            net.check_weights(weights, must_match=True)
            self._describe("Train net", main, net, 2 + kind.history_count)

        tests = [
            test for field in ("test_net_param", "test_net") for test in self._definitions(param, file, field)
        ]
        if param.net or param.HasField("net_param"):
            tests += [main] * (len(param.test_iter) - len(tests))
        test_nets = []
        for index, test in enumerate(tests):
            states = param.test_state[index : index + 1]
            if test and (test_net := self._build(test, merged_state(TEST, test.param.state, *states), net)):
                if not (net and test_net.params.keys() <= net.params.keys()):
                    test_net.check_weights(weights, must_match=False)
                self._describe(f"Test net #{index}", test, test_net, 0)
                test_nets.append(test_net)

        if net:
            if report.problems and (weights or not net.graph.is_whole or self._faulty):
                net.layers = []  # its weights are not what a run would start from
            with report.taking_warnings(lambda message: file.where(file.field_in(message))):
                warn_of_pitfalls(param, net, test_nets if len(test_nets) == len(tests) else [])

    def _definitions(
        self, param: SolverParameter, file: Prototxt, field: str
    ) -> Iterator[NetDefinition | None]:
        """The nets that a field gives, with None for one that cannot be read."""
        given: Any = next((value for known, value in param.ListFields() if known.name == field), [])
        for index, source in enumerate([given] if isinstance(given, str | NetParameter) else given):
            definition = None
            if isinstance(source, str):
                definition = self._read_net(source, file.where(field, index))
            else:
                with self.report.catching():
                    definition = file.inline_net(source, field, index)
            yield definition

    def _read_net(self, path: str, named_at: str) -> NetDefinition | None:
        with self.report.catching(named_at):
            file = Prototxt(path)
            try:
                return read_net(path)
            except CaffeError as error:
                for slip in file.slips(NetParameter, error):
                    self.report.add_problem(slip)
        return None

    def _build(
        self, definition: NetDefinition, state: NetState, lender: CheckedNet | None
    ) -> CheckedNet | None:
        with self.report.taking_warnings(lambda _: definition.path), self.report.catching():
            graph = TolerantGraph(definition, state, self._device, self.report, self._faulty)
            return CheckedNet(graph, self.report, lender)
        return None

    def _describe(
        self, role: str, definition: NetDefinition, net: CheckedNet, copies_of_weights: int
    ) -> None:
        name = f' "{definition.param.name}"' if definition.param.name else ""
        self.report.tables.append(
            describe_net(f"{role}{name}, from {definition.path}", net, copies_of_weights)
        )


def _phases(net: NetParameter) -> list[int]:
    """Those that its rules admit layers to. A net with no such rules is the same in both."""
    named: set[int] = set()
    for layer in net.layer:
        named.update(rule.phase for rule in layer.include if rule.HasField("phase"))
        named.update(TRAIN + TEST - rule.phase for rule in layer.exclude if rule.HasField("phase"))
    return sorted(named) or [net.state.phase]


@contextmanager
def _without_bytecode() -> Iterator[None]:
    """Importing a Python layer would leave a __pycache__ beside it."""
    before, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        yield
    finally:
        sys.dont_write_bytecode = before
