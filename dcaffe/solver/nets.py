"""The nets that a solver's settings name."""

import logging
from collections.abc import Iterator, Sequence
from copy import deepcopy

from dcaffe.core.layer import require
from dcaffe.core.ranks import solver_count
from dcaffe.core.seeds import derive_seed
from dcaffe.formats.definition import NetDefinition
from dcaffe.formats.files import errors_in
from dcaffe.formats.prototxt import inline_net, read_net
from dcaffe.net import Net
from dcaffe.net.parameters import list_names
from dcaffe.net.rules import merged_state
from dcaffe.proto.caffe_pb2 import TEST, TRAIN, NetParameter, NetState, Phase, SolverParameter
from dcaffe.solver.global_batch import share_out_batch

logger = logging.getLogger(__name__)

TRAIN_FIELDS = ("net", "net_param", "train_net", "train_net_param")


def check_net_fields(param: SolverParameter) -> str | NetParameter:
    """Return the train net, or its file."""
    given = [(field.name, value) for field, value in param.ListFields() if field.name in TRAIN_FIELDS]
    require(len(given) == 1, f"name the net to train with exactly one of {', '.join(TRAIN_FIELDS)}")
    named_tests = len(param.test_net_param) + len(param.test_net)
    also_for_tests = not given[0][0].startswith("train")
    require(
        len(param.test_iter) >= named_tests if also_for_tests else len(param.test_iter) == named_tests,
        "give one test_iter for each test net",
    )
    require(
        len(param.test_state) in (0, len(param.test_iter)),
        "give one test_state for each test net, or none",
    )
    require(not param.test_iter or param.test_interval > 0, "test nets need a test_interval above 0")
    source: str | NetParameter = given[0][1]
    return source


def build_nets(param: SolverParameter, path: str, inspectable: bool, seed: int) -> tuple[Net, list[Net]]:
    """The train net, and the test nets, which use its weights."""
    with errors_in(path):
        source = check_net_fields(param)
    logger.info("Creating training net from %s", source if isinstance(source, str) else path)
    main = read_net(source) if isinstance(source, str) else inline_net(source, path)
    training = main
    if param.global_batch:
        with errors_in(path):
            state = merged_state(TRAIN, main.param.state, param.train_state)
            training = share_out_batch(param, main, state, solver_count())
    if param.debug_info:  # on a copy, since test nets may come from the same definition
        training = deepcopy(training)
        training.param.debug_info = True
    net = _build(training, TRAIN, param.train_state, inspectable, seed, None)
    tests = []
    for index, definition in enumerate(_test_definitions(param, path, main)):
        logger.info("Creating test net (#%d) from %s", index, definition.path)
        state = param.test_state[index] if param.test_state else NetState()
        tests.append(_build(definition, TEST, state, inspectable, seed_of_test_net(seed, index), net))
    return net, tests


def seed_of_test_net(seed: int, index: int) -> int:
    return derive_seed(seed, index)


def load_weights(param: SolverParameter, net: Net, test_nets: Sequence[Net]) -> None:
    """Test nets share the train net's layers, and may have others of their own."""
    files = [file for entry in param.weights for file in entry.split(",") if file]
    with_own_layers = [test for test in test_nets if not test.params.keys() <= net.params.keys()]
    unloaded = set(net.params)
    for file in files:
        logger.info("Finetuning from %s", file)
        unloaded &= set(net.parameters.load(file))
        for test in with_own_layers:
            test.parameters.load(file, must_match=False)
    if files and unloaded:
        names = list_names([name for name in net.params if name in unloaded])
        logger.warning("No weights were loaded for %s; they start from their fillers", names)


def _test_definitions(param: SolverParameter, path: str, main: NetDefinition) -> Iterator[NetDefinition]:
    yield from (inline_net(net, path) for net in param.test_net_param)
    yield from map(read_net, param.test_net)
    yield from [main] * (len(param.test_iter) - len(param.test_net_param) - len(param.test_net))


def _build(
    definition: NetDefinition,
    phase: Phase.ValueType,
    override: NetState,
    inspectable: bool,
    seed: int,
    lender: Net | None,
) -> Net:
    state = merged_state(phase, definition.param.state, override)
    return Net(
        definition,
        phase=state.phase,
        level=state.level,
        stages=override.stage,
        inspectable=inspectable,
        seed=seed,
        share_with=lender,
        forward_only=lender is not None and not inspectable,
    )
