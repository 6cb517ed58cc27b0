"""The rules of a GGUF file: which tensors are stored in blocks, and in which type."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import qcore
from qcore import Graph, InputError, Operation, QuantConfig, QuantSpec
from qcore.quant import RequestedFormat
from qcore_transformers.gguf_model import FILE_SETTING
from qcore_transformers.llama import base, layout, mixes
from qcore_transformers.llama.description import Description, Matrix
from qcore_transformers.llama.source import Source
from qcore_transformers.llama.types import TYPES


def spec_of(name: str, axis: int = 0) -> QuantSpec:
    return QuantSpec(kind=TYPES[name], axis=axis, **TYPES[name].defaults)


@dataclass(frozen=True)
class _Group:
    """Parameters that must have one type, as they share a tensor or one holds several; and those tensors."""

    parameters: frozenset[str]
    tensors: frozenset[str]


@dataclass(frozen=True)
class GgufTarget(qcore.Target):
    #: As `llama-quantize` spells it.
    mix: str = "Q4_K_M"
    #: The float file that describes the model, unless its family's table does.
    base: Path | None = None

    def base_for(self, source: Source) -> Path | None:
        """A model that was read from a GGUF file has that for its base, as its config lacks some of the file's keys."""
        if self.base or not (name := source.model.settings.get(FILE_SETTING)):
            return self.base
        if file := next((path for path in source.graph.sources if path.name == name), None):
            return file
        raise InputError(f"this model was read from a GGUF file, whose keys it needs; give --backend gguf:base={name}")

    def describe(self, source: Source) -> Description:
        file = self.base_for(source)
        return base.describe(source, file) if file else layout.describe(source)

    def adjust(self, graph: Graph, config: QuantConfig, requested: Mapping[Operation, RequestedFormat]) -> None:
        """Give each matrix the type that a rule asks for, or else the mix's; or its substitute, if it does not fit."""
        source = Source(graph)
        description = self.describe(source)
        mix, groups = mixes.Mix(self.mix, description), _groups(description)
        choices: dict[_Group, tuple[str | None, str]] = {}
        for name, parameter in source.parameters.items():
            if (quantizer := parameter.quantizer(config)) is None:
                continue
            if (group := groups.get(name)) and group not in choices:
                choices[group] = _choose(group, source, description, mix, requested)
            chosen, reason = choices[group] if group else (None, "llama.cpp takes it as it is")
            config.reasons[parameter.operation.name] = reason
            if chosen:
                quantizer.spec = spec_of(chosen, quantizer.spec.axis)
            else:
                config.set_input(parameter.operation, parameter.index, None)


def _groups(description: Description) -> dict[str, _Group]:
    """By parameter, for those in tensors that may be quantized."""
    groups: dict[str, _Group] = {}
    for name, tensor in description.tensors.items():
        if not (isinstance(tensor, Matrix) and mixes.is_quantized(name, tensor.shape)):
            continue
        tied = {other for other, stored in description.ties.items() if stored in tensor.parameters}
        earlier = [groups[parameter] for parameter in tensor.parameters if parameter in groups]
        group = _Group(
            frozenset(tensor.parameters).union(tied, *(other.parameters for other in earlier)),
            frozenset({name}).union(*(other.tensors for other in earlier)),
        )
        groups.update(dict.fromkeys(group.parameters, group))
    return groups


def _choose(
    group: _Group,
    source: Source,
    description: Description,
    mix: mixes.Mix,
    requested: Mapping[Operation, RequestedFormat],
) -> tuple[str | None, str]:
    """A type, or None for float, and the reason. Where the mix has several for a group, the narrowest."""
    operations = [source.parameters[name].operation for name in sorted(group.parameters)]
    asked = [requested[operation] for operation in operations if operation in requested]
    if len(asked) < len(operations) or not all(request.weights.quantize for request in asked):
        return None, "it is stored with a weight that stays float"
    if not all(map(source.fits_float16, group.parameters)):
        return None, "float32, as its weights lie outside the range of float16"
    pinned = next((request for request in asked if request.weights.kind), None)
    wanted = str(pinned.weights.kind) if pinned else max(map(mix.type_of, group.tensors), key=mixes.ORDER.index)
    length = description.tensors[min(group.tensors)].shape[-1]
    chosen = mixes.fitting(wanted, length)
    if chosen != wanted and wanted not in mixes.FLOATS:
        return chosen, f"{chosen or 'float16'}, as the blocks of {wanted} do not divide rows of {length}"
    return chosen, (pinned and pinned.reason) or wanted
