"""The backend `mlx`."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

import qcore
from qcore import Graph, InputError, QuantConfig, QuantSpec, Recipe, Registry
from qcore.graph import release
from qcore.pipeline import Export, WrittenFile
from qcore.quant import Format, Rule
from qcore_transformers import attachments, hub, origin, shards
from qcore_transformers.card import model_card
from qcore_transformers.mlx import affine, families
from qcore_transformers.mlx.placement import USER, MlxTarget
from qcore_transformers.mlx.running import InMlx, lacks_family
from qcore_transformers.origin import Parameter


@dataclass(frozen=True)
class Mlx:
    """A language model's folder for mlx-lm, in MLX's affine format."""

    #: 2, 3, 4, 5, 6 or 8.
    bits: int = 4
    #: How many weights share a scale and a bias: 32, 64 or 128. Rows that it does not divide get a smaller one.
    group: int = 64

    def __post_init__(self) -> None:
        self.target.check(self.target.weights, "weights")

    @property
    def target(self) -> qcore.Target:
        return MlxTarget(
            "mlx",
            weights=QuantSpec(self.bits, block=self.group, **affine.Affine.defaults),
            layers=frozenset(),
            integer_bias=False,
            formats=frozenset({"int", *(format.name for format in affine.FORMATS.values())}),
            weight_only=True,
            fixed_graph=True,
            fallbacks={f"{bits}-bit": Rule(weights=Format(bits=bits), reason=f"{bits} bits") for bits in affine.BITS},
        )

    def validate(self, model: Any, data: Any, recipe: Recipe) -> None:
        source = origin.model_of(model, USER)
        if not source.has_own_code and source.task != "decoder":
            raise InputError(f'{USER} writes only decoders, and "{source}" is an {source.task}; write an ONNX folder')
        if lacks_family(settings := families.settings_of(source, tied=False)):
            raise InputError(
                f'the installed mlx-lm has no model of the type "{settings["model_type"]}"; write a GGUF file'
            )

    def side_files(self, graph: Graph, path: Path) -> list[Path]:
        return shards.folder_files(graph, path, USER)

    def write(self, graph: Graph, config: QuantConfig, path: Path, registry: Registry) -> list[str]:
        origin.refuse_corrections(config, USER)
        model, parameters = origin.model_of(graph, USER), origin.parameters(graph, USER)
        if not all(isinstance(quantizer.spec.format, affine.Affine) for quantizer in config.quantizers()):
            raise InputError(f"{USER} stores only its own format; quantize the model with this backend")
        ties = origin.ties(graph, parameters)
        for name, source in ties.items():
            if not parameters.pop(name).equals(parameters[source], graph, config):
                raise InputError(f'mlx-lm ties "{name}" to "{source}", but a pass has parted them; leave that out')
        settings = families.settings_of(model, tied=bool(ties))
        if formats := _formats(graph, config, parameters):
            settings["quantization"] = settings["quantization_config"] = formats
        attachments.write(model.files, path)
        (path / hub.CONFIG).write_text(json.dumps(settings, indent=2), encoding="utf-8")
        shards.save(_tensors(graph, config, parameters), path)
        return []

    def card(self, result: qcore.Result, exports: Sequence[Export], earlier: str) -> str:
        return model_card(result, exports, earlier, library="mlx")

    def open(self, file: WrittenFile) -> qcore.Runner:
        return InMlx(file)


def _formats(graph: Graph, config: QuantConfig, parameters: Mapping[str, Parameter]) -> dict[str, Any]:
    """The usual format, and by their names the layers that have another."""
    formats = {
        layer: {"group_size": quantizer.spec.block, "bits": quantizer.spec.bits, "mode": "affine"}
        for parameter in parameters.values()
        if (quantizer := parameter.quantizer(config))
        for layer in _layers_of(graph, parameter)
    }
    if not (used := list(formats.values())):
        return {}
    usual = max(used, key=used.count)
    return usual | {layer: format for layer, format in formats.items() if format != usual}


def _layers_of(graph: Graph, parameter: Parameter) -> list[str]:
    """Those that a matrix becomes. All but experts keep the checkpoint's names, which mlx-lm turns into its own."""
    if parameter.experts:
        return families.expert_layers(origin.model_of(graph, USER).settings["model_type"], parameter.name)
    return [origin.Origin.of(graph).renamed.get(parameter.name, parameter.name).removesuffix(".weight")]


def _tensors(graph: Graph, config: QuantConfig, parameters: Mapping[str, Parameter]) -> Iterator[tuple[str, Tensor]]:
    dtype, renamed = origin.stored_type(graph), origin.Origin.of(graph).renamed
    for name, parameter in parameters.items():
        if quantizer := parameter.quantizer(config):
            codes, scale, offset = parameter.coded(graph, quantizer)
            parts = {"weight": affine.packed(codes, quantizer.spec.bits), "scales": scale, "biases": -offset}
        else:
            parts = {"weight": parameter.value(graph)}
        if quantizer or parameter.experts:
            layers = _layers_of(graph, parameter)
            for part, tensor in parts.items():
                for layer, rows in zip(layers, tensor.chunk(len(layers), -2), strict=True):
                    yield f"{layer}.{part}", shards.narrowed(rows, dtype)
        else:
            yield renamed.get(name, name), shards.narrowed(parts["weight"], dtype)
        release(parameter.value(graph))
