"""The rules of a folder for mlx-lm: which weights are quantized, and in which groups."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import qcore
from qcore import Graph, InputError, Operation, QuantConfig, QuantSpec
from qcore.quant import RequestedFormat
from qcore_transformers import origin
from qcore_transformers.mlx import affine, families
from qcore_transformers.origin import Parameter

USER = "the backend mlx"


@dataclass(frozen=True)
class MlxTarget(qcore.Target):
    def check(self, spec: QuantSpec, role: Literal["weights", "activations"]) -> None:
        if spec.bits not in affine.BITS:
            raise InputError(f"MLX has weights of 2, 3, 4, 5, 6 or 8 bits, not of {spec.bits}")
        if spec.granularity == "block" and spec.block not in affine.GROUPS:
            raise InputError(f"MLX has groups of 32, 64 or 128 weights, not of {spec.block}")

    def adjust(self, graph: Graph, config: QuantConfig, requested: Mapping[Operation, RequestedFormat]) -> None:
        """Of an integer format that a recipe asks for, only the bits and the size of the groups count."""
        parameters, linear = origin.parameters(graph, USER), origin.linear_layers(graph, every=True)
        model_type = origin.model_of(graph, USER).settings.get("model_type", "")
        if not origin.linear_layers(graph):
            raise InputError(f"{USER} quantizes Linear layers, and {graph.name} has none; write a GGUF or ONNX file")
        for name, parameter in parameters.items():
            if parameter.experts:
                families.expert_layers(model_type, name)  # to refuse them before the work
            if (quantizer := parameter.quantizer(config)) is None:
                continue
            spec, length = quantizer.spec, parameter.shape(graph)[-1]
            wanted = spec.block if spec.granularity == "block" else self.weights.block
            groups = [size for size in affine.GROUPS if size <= wanted and length % size == 0]
            if not (parameter.experts or parameter.operation.kind == "Gather" or name.rpartition(".")[0] in linear):
                _keep_float(config, parameter, "mlx-lm quantizes only Linear layers, experts and tables")
            elif not groups:
                _keep_float(config, parameter, f"no group of MLX divides rows of {length}")
            else:
                quantizer.spec = _spec(graph, parameter, spec.bits, max(groups))
        for name, source in origin.ties(graph, parameters).items():
            _unify(graph, config, [parameters[name], parameters[source]])


def _spec(graph: Graph, parameter: Parameter, bits: int, group: int) -> QuantSpec:
    format = affine.FORMATS[origin.stored_type(graph)]
    axis = 0 if parameter.transposed and not parameter.experts else 1
    return QuantSpec(bits, format, axis=axis, block=group, **format.defaults)


def _keep_float(config: QuantConfig, parameter: Parameter, reason: str) -> None:
    config.set_input(parameter.operation, parameter.index, None)
    config.reasons[parameter.operation.name] = reason


def _unify(graph: Graph, config: QuantConfig, tied: list[Parameter]) -> None:
    """mlx-lm multiplies by the table where the head is tied to it, so both get the more precise format."""
    placed = {parameter: quantizer for parameter in tied if (quantizer := parameter.quantizer(config))}
    specs = [quantizer.spec for quantizer in placed.values()]
    for parameter, quantizer in placed.items():
        if len(placed) < len(tied):
            _keep_float(config, parameter, "it is stored with a weight that stays float")
        else:
            bits, group = max(spec.bits for spec in specs), min(spec.block for spec in specs)
            quantizer.spec = _spec(graph, parameter, bits, group)
