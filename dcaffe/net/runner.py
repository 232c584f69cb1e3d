"""Running a net's plan: recorded once for each set of shapes, and replayed from then on."""

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from itertools import chain, pairwise
from typing import Literal

import numpy as np

from dcaffe.core.blob import Blob
from dcaffe.core.group import Group
from dcaffe.core.layer import DeviceLayer, require
from dcaffe.devices.base import Recording
from dcaffe.devices.buffer import Buffer
from dcaffe.formats.files import errors_in
from dcaffe.kernels import Grid, elementwise
from dcaffe.net.graph import Graph
from dcaffe.net.mirrors import Mirrors
from dcaffe.net.plan import Plan
from dcaffe.net.steps import Step

Arrays = dict[str, np.ndarray]
Issue = Callable[[list[Step]], None]
Callback = Callable[[int], object]  # gets a layer's index
Moment = Literal["before_forward", "after_forward", "before_backward", "after_backward"]


class Runner:
    """A forward pass is one recording, or goes in stages if Python has to run between its layers."""

    def __init__(self, graph: Graph, plan: Plan, mirrors: Mirrors) -> None:
        self.plan = plan
        self._graph, self._device, self._mirrors = graph, graph.device, mirrors
        self._last = len(graph.nodes) - 1
        self._preparing = [
            node for node in graph.nodes if type(node.layer).prepare is not DeviceLayer.prepare
        ]
        self._callbacks: dict[Moment, list[Callback]] = {}
        self._recordings: dict[Hashable, Recording] = {}
        self._recorded_at = -1
        self.passes = 0  # that began at the first layer
        self._totals: dict[str | None, tuple[Buffer, Buffer]] = {}  # of each output, and of the loss

    def add_callback(self, moment: Moment, callback: Callback) -> None:
        self.plan.require_inner_blobs("a callback for each layer")
        with self._mirrors.synchronized():
            self.plan.cut(*range(self._last + 1))
        self._callbacks.setdefault(moment, []).append(callback)
        self.forget_recordings()

    def forward(self, start: int, end: int) -> None:
        self._check_range(start, end)
        with self._mirrors.synchronized():
            self._begin_forward(start, end)
            self._replay("forward", self.issue_forward, start, end)
        self._graph.check_faults()

    def backward(self, start: int, end: int) -> None:
        self._check_range(end, start)
        require(not self.plan.is_forward_only, "this net was built with forward_only=True")
        with self._mirrors.synchronized():
            self._replay("backward", self.issue_backward, end, start)

    def run(self, key: Hashable, issue: Issue, group: Group | None = None) -> None:
        """Fetch input, and run what `issue` issues for all the steps, beginning with `issue_forward`.

        `key` names the recording. The ranks of a `group` all record anew when one must: NCCL needs them to
        capture its calls together.
        """
        self._begin_forward(0, self._last)
        if group is not None and group.maximum(self._is_stale((key, 0, self._last))):
            self._recordings.pop((key, 0, self._last), None)
        self._replay(key, issue, 0, self._last)

    def issue_forward(self, steps: list[Step]) -> None:
        if not self._goes_in_stages:
            self.plan.issue_layers(steps)
        self.plan.issue_loss(steps)

    def issue_backward(self, steps: list[Step]) -> None:
        for step in reversed(steps):
            self._issue_callbacks("before_backward", step)
            self.plan.issue_backward(step)
            self._issue_callbacks("after_backward", step)

    def average(
        self, outputs: Mapping[str, Blob], passes: int, after_pass: Callable[[int], None] | None
    ) -> tuple[float, Arrays]:
        """The sums are taken on the device, so that it never has to wait, and in twice its precision."""

        def add(name: str | None, values: Buffer) -> None:
            if name not in self._totals or self._totals[name][0].size != values.size:
                require(done == 0, f'output "{name}" changes size between passes, so it has no average')
                self._totals[name] = self._device.allocate(values.size), self._device.allocate(values.size)
            self._device.launch(elementwise.accumulate, Grid((), values.size), values, *self._totals[name])

        def issue(steps: list[Step]) -> None:
            self.issue_forward(steps)
            add(None, self.plan.loss)
            for name, blob in outputs.items():
                add(name, blob.arranged().data())

        def mean(name: str | None) -> np.ndarray:
            total, remainder = map(self._device.download, self._totals[name])
            return np.asarray(np.add(total, remainder, dtype=np.float64) / passes)

        require(passes > 0, f"an average needs at least one pass, not {passes}")
        for part in chain.from_iterable(self._totals.values()):
            self._device.fill(part, 0)
        with self._mirrors.synchronized():
            for done in range(passes):
                self.run("average", issue)
                if after_pass:
                    after_pass(done)
        self._graph.check_faults()
        return float(mean(None)[0]), {name: mean(name) for name in outputs}

    @property
    def has_callbacks(self) -> bool:
        return bool(self._callbacks)

    def forget_recordings(self) -> None:
        self._recordings.clear()

    def _check_range(self, first: int, last: int) -> None:
        require(first >= 0 and last <= self._last, f"the net's layers are numbered from 0 to {self._last}")
        if (first, last) != (0, self._last):
            self.plan.require_inner_blobs("running some of the layers")

    @property
    def _goes_in_stages(self) -> bool:
        return bool(self.plan.breaks or self._callbacks)

    def _begin_forward(self, first: int, last: int) -> None:
        """Fetch input. Where the pass goes in stages, also run those."""
        self.passes += first == 0
        if not self._goes_in_stages:
            self._prepare(first, last)
            return
        breaks = range(last + 1) if self._callbacks else self.plan.breaks
        for start, end in pairwise([first, *(at for at in breaks if first < at <= last), last + 1]):
            if start >= end:
                continue
            self._call_back("before_forward", start)
            self._prepare(start, end - 1)
            if start in self.plan.breaks:
                self.plan.prepare_at_break(start)
            self._replay("stage", self.plan.issue_layers, start, end - 1)
            self._call_back("after_forward", start)

    def _issue_callbacks(self, moment: Moment, step: Step) -> None:
        if moment in self._callbacks:
            self._device.on_host(partial(self._call_back, moment, step.nodes[0].index))

    def _call_back(self, moment: Moment, index: int) -> None:
        for callback in self._callbacks.get(moment, ()):
            with self._mirrors.released():
                callback(index)

    def _prepare(self, first: int, last: int) -> None:
        for node in self._preparing:
            if first <= node.index <= last:
                with errors_in(node.place):
                    node.layer.prepare(node.top)

    def _is_stale(self, key: Hashable) -> bool:
        return self._recorded_at != self._graph.revision.number or key not in self._recordings

    def _replay(self, name: Hashable, issue: Issue, first: int, last: int) -> None:
        key, revision = (name, first, last), self._graph.revision
        if self._is_stale(key):
            steps = self.plan.steps(first, last)
            if self._recorded_at != revision.number:
                self.forget_recordings()
            self._recordings[key] = self._device.record(lambda: issue(steps))
            self._recorded_at = revision.number
        self._recordings[key]()
