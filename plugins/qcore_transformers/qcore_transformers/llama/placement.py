"""The rules of a GGUF file: which tensors are stored in blocks, and in which type."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import qcore
from qcore import Graph, Operation, QuantConfig, QuantSpec
from qcore.quant import RequestedFormat
from qcore_transformers import origin
from qcore_transformers.llama import mixes
from qcore_transformers.llama.families import HEAD, TABLE, Architecture, block_of, role
from qcore_transformers.llama.halves import fits_float16
from qcore_transformers.llama.types import TYPES

USER = "the backend gguf"


def spec_of(name: str, axis: int = 0) -> QuantSpec:
    return QuantSpec(kind=TYPES[name], axis=axis, **TYPES[name].defaults)


def tensors_of(graph: Graph) -> tuple[Architecture, dict[str, origin.Parameter]]:
    """The model's parameters by their names in the file."""
    architecture, parameters = Architecture(origin.model_of(graph, USER)), origin.parameters(graph, USER)
    return architecture, {architecture.tensor_name(name): parameter for name, parameter in parameters.items()}


@dataclass(frozen=True)
class GgufTarget(qcore.Target):
    #: As `llama-quantize` spells it.
    mix: str = "Q4_K_M"

    def adjust(self, graph: Graph, config: QuantConfig, requested: Mapping[Operation, RequestedFormat]) -> None:
        """Give each matrix the type that a rule asks for, or else the mix's; or its substitute, if it does not fit."""
        architecture, tensors = tensors_of(graph)
        mix = mixes.Mix(self.mix, architecture.blocks, architecture.heads // architecture.key_heads)
        asked = {name: requested[tensor.operation].weights for name, tensor in tensors.items()}
        is_tied = tensors[TABLE].value(graph).equal(tensors[HEAD].value(graph))
        for name, tensor in tensors.items():
            if (quantizer := tensor.quantizer(config)) is None:
                continue
            # A tied table and head are stored once, so what is asked for either holds for both.
            names = (name, HEAD, TABLE) if is_tied and name in (TABLE, HEAD) else (name,)
            pinned = next((str(asked[other].kind) for other in names if asked[other].kind), None)
            wanted = pinned or mix.type_of("output" if len(names) > 1 else role(name), block_of(name))
            length = graph.constants[tensor.operation.inputs[tensor.index]].shape[quantizer.spec.axis]
            chosen = None if wanted in mixes.FLOATS else mixes.fitting(wanted, length)
            if role(name) == "position_embd":
                chosen, reason = None, "llama.cpp adds positions in float"
            elif not all(asked[other].quantize for other in names):
                chosen, reason = None, "it is tied to a weight that stays float"
            elif not fits_float16(tensor.value(graph)):
                chosen, reason = None, "float32, as its weights lie outside the range of float16"
            elif chosen != wanted and wanted not in mixes.FLOATS:
                reason = f"{chosen or 'float16'}, as the blocks of {wanted} do not divide rows of {length}"
            else:
                reason = (pinned and requested[tensor.operation].reason) or wanted
            config.reasons[tensor.operation.name] = reason
            if chosen:
                quantizer.spec = spec_of(chosen, quantizer.spec.axis)
            else:
                config.set_input(tensor.operation, tensor.index, None)
