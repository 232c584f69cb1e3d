"""Which layers a net has in a given phase, level and set of stages."""

from dcaffe.errors import CaffeError
from dcaffe.proto.caffe_pb2 import LayerParameter, NetState, NetStateRule, Phase


def merged_state(phase: Phase.ValueType, *states: NetState) -> NetState:
    """Later states override earlier ones, and add their stages."""
    merged = NetState(phase=phase)
    for state in states:
        merged.MergeFrom(state)
    return merged


def is_included(layer: LayerParameter, state: NetState) -> bool:
    if layer.include and layer.exclude:
        raise CaffeError("give include rules or exclude rules, not both")
    if layer.include:
        return any(_meets(state, rule) for rule in layer.include)
    return not any(_meets(state, rule) for rule in layer.exclude)


def _meets(state: NetState, rule: NetStateRule) -> bool:
    return (
        (not rule.HasField("phase") or rule.phase == state.phase)
        and (not rule.HasField("min_level") or state.level >= rule.min_level)
        and (not rule.HasField("max_level") or state.level <= rule.max_level)
        and all(stage in state.stage for stage in rule.stage)
        and not any(stage in state.stage for stage in rule.not_stage)
    )
