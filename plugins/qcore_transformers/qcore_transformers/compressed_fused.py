"""Layers that vLLM fuses into one, and therefore takes only in one format."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from qcore import Operation, QuantConfig, QuantSpec

#: By their last names, the layers of one module that share an input and a kernel.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)


def adjust(config: QuantConfig, layers: Mapping[str, Operation]) -> None:
    """Give each layer of a group the most precise format among them, so that none is worse than was asked."""
    groups = defaultdict(list)
    for name, operation in layers.items():
        module, _, last = name.rpartition(".")
        for names in _FUSED:
            if last in names:
                groups[module, names].append(operation)
    for group in groups.values():
        _unify(config, group)


def _unify(config: QuantConfig, group: list[Operation]) -> None:
    def spec(operation: Operation, index: int) -> QuantSpec | None:
        return quantizer.spec if (quantizer := config.input(operation, index)) else None

    def precision(operation: Operation) -> tuple[int, ...]:
        if (weight := spec(operation, 1)) is None:
            return (1,)
        return 0, weight.bits, weight.granularity == "block", -weight.block, weight.granularity != "tensor"

    widest = max(group, key=precision)
    wanted = spec(widest, 1)
    shares_input = wanted is not None and all(spec(operation, 0) == spec(widest, 0) for operation in group)
    for operation in group:
        before = spec(operation, 0), spec(operation, 1)
        if not shares_input:
            config.set_input(operation, 0, None)
        if (weight := config.input(operation, 1)) and wanted:
            weight.spec = wanted
        else:
            config.set_input(operation, 1, None)
        if (spec(operation, 0), spec(operation, 1)) != before:
            config.reasons[operation.name] = "vLLM fuses it with layers beside it, so all have one format"
