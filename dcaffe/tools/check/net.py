"""A net that is built only to be looked at."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

from dcaffe.errors import CaffeError
from dcaffe.formats.weights import read_weights
from dcaffe.net import Net
from dcaffe.net.mirrors import Mirrors
from dcaffe.net.node import Node
from dcaffe.net.parameters import Parameters, list_names
from dcaffe.net.plan import Plan
from dcaffe.tools.check.graph import TolerantGraph
from dcaffe.tools.check.report import Report

logger = logging.getLogger(__name__)

T = TypeVar("T")


class CheckedNet(Net):
    """It has a net's layers and parameters, for the solver's advice, but cannot run."""

    graph: TolerantGraph

    def __init__(self, graph: TolerantGraph, report: Report, lender: Net | None) -> None:
        self.graph, self._forward_only = graph, lender is not None
        self._report, self.device = report, graph.device
        self.layers = [node.layer.face for node in graph.nodes]
        self.params = graph.params
        self.mirrors = Mirrors([])
        # The channels of a source that did not open are a guess, and so are the weights that read them.
        guessed = {blob.data_storage for blob in graph.assumed}
        self._certain = [n for n in graph.nodes if not guessed.intersection(b.data_storage for b in n.bottom)]
        self.parameters = self._past_faults(graph.nodes, lambda parameters: parameters) or Parameters([])
        with_own_values = [node for node in graph.nodes if node.layer.param.blobs]
        self._past_faults(with_own_values, lambda parameters: parameters.initialize(0, {}))
        if lender is not None:
            self._past_faults(self._certain, lambda parameters: parameters.share_with(lender.params))

    def check_weights(self, files: Sequence[tuple[str, str]], must_match: bool) -> None:
        """Each file comes with the place that names it."""
        unloaded = list(self.params)
        for file, place in files:
            try:
                weights = read_weights(file)
            except CaffeError as error:
                self._report.add_problem(f"{place}: {error}" if place else str(error))
                unloaded = []
                continue
            if must_match and self.graph.is_whole and not weights.keys() & self.params.keys():
                with self._report.catching(place):
                    self.parameters.take(weights, file)
                unloaded = []
            self._past_faults(
                self._certain, partial(Parameters.take, weights=weights, path=file, must_match=False)
            )
            unloaded = [name for name in unloaded if name not in weights]
        if must_match and files and unloaded:
            logger.warning(
                "No weights would be loaded for %s; they start from their fillers", list_names(unloaded)
            )

    def activation_bytes(self) -> int | None:
        """What the blobs take on the command line, where layers fuse and memory is reused."""
        graph = self.graph
        if graph.is_whole:
            with self._report.catching(), suppress(MemoryError):  # a login node may limit even idle memory
                visible = [graph.blobs[name] for name in (*graph.inputs, *graph.outputs)]
                plan = Plan(graph, False, visible, self._forward_only)
                plan.steps(0, len(graph.nodes) - 1)
                return plan.activation_bytes()
        return None

    def _past_faults(self, nodes: Sequence[Node], action: Callable[[Parameters], T]) -> T | None:
        """Try again without each layer that the engine refuses."""
        while True:
            try:
                return action(Parameters(nodes))
            except CaffeError as error:
                self._report.add_problem(str(error))
                rest = [node for node in nodes if not str(error).startswith(f"{node.place}: ")]
                if len(rest) == len(nodes):
                    return None
                nodes = rest
