"""The backend `compressed-tensors`: a model folder that transformers and vLLM load."""

from __future__ import annotations

import fnmatch
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

import qcore
from qcore import Graph, InputError, Operation, QuantConfig, Quantizer, QuantSpec, Recipe, Registry
from qcore.errors import listing
from qcore.execute import put_aside
from qcore.graph import release
from qcore.pipeline import Export, WrittenFile
from qcore.quant import Format, RequestedFormat, Rule
from qcore_transformers import attachments, compressed_experts, compressed_fused, origin, shards, weights
from qcore_transformers.bits import interleave
from qcore_transformers.card import model_card
from qcore_transformers.pretrained import Pretrained
from qcore_transformers.running import InTransformers

_USER = "the backend compressed-tensors"
#: The sizes of a group that vLLM's kernels take.
_GROUPS = (128, 64, 32)
_FLOAT = Format(quantize=False)
_LADDER = {
    "4-bit": Rule(weights=Format(bits=4, block=128), activations=_FLOAT, reason="4-bit weights in groups of 128"),
    "4-bit-fine": Rule(weights=Format(bits=4, block=32), activations=_FLOAT, reason="4-bit weights in groups of 32"),
    "8-bit": Rule(
        weights=Format(bits=8, granularity="channel", signed=True, symmetric=True),
        activations=_FLOAT,
        reason="8-bit weights and float arithmetic",
    ),
    "float": Rule(weights=_FLOAT, activations=_FLOAT, reason="float"),
}


@dataclass(frozen=True)
class _Target(qcore.Target):
    def check(self, spec: QuantSpec, role: Literal["weights", "activations"]) -> None:
        if role == "weights":
            is_valid = spec.bits in (4, 8) and (spec.granularity != "block" or spec.kind == "int")
        else:
            is_valid = spec.bits == 8 and spec.signed and spec.symmetric and spec.granularity in ("tensor", "row")
        if not is_valid or (role == "activations" and spec.rounding != "half_even"):
            raise InputError(
                f"compressed-tensors has no {role} in {spec}; it has weights of 4 or 8 bits, and symmetric activations "
                "of 8 bits for each tensor or token"
            )

    def adjust(self, graph: Graph, config: QuantConfig, requested: Mapping[Operation, RequestedFormat]) -> None:
        """Only the Linear layers are quantized, and the runtimes keep a language model's head in float."""
        parameters = origin.parameters(graph, _USER)
        linear = {parameters[f"{name}.weight"].operation for name in origin.linear_layers(graph)}
        experts = {name: parameter for name, parameter in parameters.items() if parameter.experts}
        linear |= {parameter.operation for parameter in experts.values()}
        for port, _ in config.items():
            if graph[port.operation] not in linear:
                config.set(port, None)
                config.reasons[port.operation] = "compressed-tensors quantizes only the Linear layers before the head"
        if not config.quantizers() and not linear:
            raise InputError(f"{_USER} quantizes Linear layers, and {graph.name} has none; write a GGUF or ONNX file")
        for operation in linear:
            data, weight = config.input(operation, 0), config.input(operation, 1)
            if data and data.spec.dynamic and not requested[operation].activations.granularity:
                data.spec = replace(data.spec, granularity="row")  # as fast as one scale, in every kernel
            if weight and weight.spec.granularity == "block":
                weight.spec = _dividing(weight.spec, graph.constants[operation.inputs[1]].shape[weight.spec.axis])
            if data and weight and not (weight.spec.bits == 8 and weight.spec.symmetric and weight.spec.signed):
                raise InputError(f'"{operation.name}" has integer activations, which need symmetric 8-bit weights')
        layers = {name: parameters[f"{name}.weight"].operation for name in origin.linear_layers(graph)}
        compressed_fused.adjust(config, layers)
        packed = [name for name, operation in layers.items() if _is_packed(config, operation)]
        if packed and not _loads_packed(origin.model_of(graph, _USER), packed):
            raise InputError(
                f"transformers cannot load a {graph.name} with packed weights, as its code reads them while loading; "
                "take --recipe int8 or fp8, or write an ONNX folder"
            )
        if experts:
            compressed_experts.adjust(graph, config, experts, origin.model_of(graph, _USER).skeleton())

    def constrain(self, graph: Graph, config: QuantConfig) -> None:
        """A model is loaded with its scales in the type of its weights."""
        dtype = origin.stored_type(graph)
        for quantizer in config.quantizers():
            if quantizer.scale is not None:
                scale = quantizer.scale.to(dtype).float().clamp(min=torch.finfo(dtype).tiny * torch.finfo(dtype).eps)
                if not scale.equal(quantizer.scale):
                    quantizer.scale = put_aside(scale) if graph.annotations.untraced_by else scale


def _is_packed(config: QuantConfig, layer: Operation) -> bool:
    weight = config.input(layer, 1)
    return weight is not None and _layout(weight.spec, config.input(layer, 0)) == "pack-quantized"


def _loads_packed(model: Pretrained, layers: list[str]) -> bool:
    """`from_pretrained` also initializes the modules around a packed layer, which then has no `weight`."""
    if model.has_own_code:  # which may not run here
        return True
    module = model.skeleton()
    for name, part in module.named_modules():
        part._is_hf_initialized = name in layers
    for name in layers:
        del module.get_submodule(name).weight
    try:
        module.initialize_weights()
    except AttributeError:
        return False
    return True


def _dividing(spec: QuantSpec, length: int) -> QuantSpec:
    """Groups must divide a row."""
    for size in (spec.block, *(size for size in _GROUPS if size < spec.block)):
        if length % size == 0:
            return replace(spec, block=size)
    return replace(spec, granularity="channel", axis=1 - spec.axis)


@dataclass(frozen=True)
class CompressedTensors:
    """A model folder for transformers and vLLM, with 4-bit or 8-bit weights, W8A8 or FP8.

    It quantizes the Linear layers before the head, and refuses encoder-decoders and GPT-2. Tensors keep the
    checkpoint's names. Layers that vLLM fuses, such as the queries, keys and values, all get the most precise format
    that any of them has. Experts get symmetric weights, and stay in float where the checkpoint has all of them in one
    tensor, as those of Granite and gpt-oss do.
    """

    @property
    def target(self) -> qcore.Target:
        products = frozenset({"MatMul", "Gemm"})
        return _Target(
            "compressed-tensors",
            activations=QuantSpec(),
            layers=products,
            float_output=products,
            dynamic=products,
            integer_bias=False,
            formats=frozenset({"int", "e4m3"}),
            fixed_graph=True,
            fallbacks=_LADDER,
        )

    def validate(self, model: Any, data: Any, recipe: Recipe) -> None:
        source = origin.model_of(model, _USER)
        if source.settings.get("is_encoder_decoder"):
            raise InputError(f'{_USER} writes no encoder-decoder, as "{source}" is; write an ONNX folder')

    def side_files(self, graph: Graph, path: Path) -> list[Path]:
        return shards.folder_files(graph, path, _USER)

    def write(self, graph: Graph, config: QuantConfig, path: Path, registry: Registry) -> list[str]:
        origin.refuse_corrections(config, _USER)
        model, parameters = origin.model_of(graph, _USER), origin.parameters(graph, _USER)
        layers = {name: parameters[f"{name}.weight"] for name in origin.linear_layers(graph)}
        layers |= {name: parameter for name, parameter in parameters.items() if parameter.experts}
        layers = {name: weight for name, weight in layers.items() if weight.quantizer(config)}
        if stray := {port.operation for port, _ in config.items()} - {w.operation.name for w in layers.values()}:
            raise InputError(f'{_USER} cannot quantize "{min(stray)}"; quantize the model with this backend')
        attachments.write(model.files, path)
        settings, tied = dict(model.settings), origin.ties(graph, parameters)
        if not all(parameters[name].equals(parameters[source], graph, config) for name, source in tied.items()):
            tied, settings["tie_word_embeddings"] = {}, False
        if layers:
            settings["quantization_config"] = _quantization_config(graph, config, layers)
        (path / "config.json").write_text(json.dumps(settings, indent=2), encoding="utf-8")
        shards.save(_tensors(graph, config, {n: p for n, p in parameters.items() if n not in tied}), path)
        unused = origin.Origin.of(graph).unused
        if kept := weights.parts(dict.fromkeys(unused, 0), parameters):
            return [f"So that it loads whole, the folder still holds {listing(kept)}, in float and not measured."]
        return []

    def left_out(self, graph: Graph) -> list[str]:
        """Only the parts that the module has no place for. Each is a pattern for its tensors, and then its size."""
        kept = [f"{name}." for name in origin.Origin.of(graph).unused]
        parts = [part for part in graph.left_out if part not in attachments.modules(graph.attachments)]
        return [part for part in parts if not fnmatch.filter(kept, f"{part.split()[0]}.*")]

    def card(self, result: qcore.Result, exports: Sequence[Export], earlier: str) -> str:
        return model_card(result, exports, earlier, library="transformers")

    def open(self, file: WrittenFile) -> qcore.Runner:
        return InTransformers(file)

    def open_float(self, file: WrittenFile, scratch: Path) -> qcore.Runner:
        self.write(file.graph, QuantConfig(), scratch, file.registry)
        return InTransformers(replace(file, path=scratch))


def _arguments(spec: QuantSpec) -> dict[str, Any]:
    strategy = {"block": "group", "row": "token"}.get(spec.granularity, spec.granularity)
    arguments = {"num_bits": spec.bits, "type": "int" if spec.kind == "int" else "float", "strategy": strategy}
    arguments |= {"symmetric": spec.symmetric, "dynamic": spec.dynamic}
    return arguments | ({"group_size": spec.block} if strategy == "group" else {})


def _layout(weight: QuantSpec, data: Quantizer | None) -> str:
    return "float-quantized" if weight.kind != "int" else "int-quantized" if data else "pack-quantized"


def _quantization_config(graph: Graph, config: QuantConfig, layers: Mapping[str, origin.Parameter]) -> dict[str, Any]:
    schemes = defaultdict(list)
    for name, layer in sorted(layers.items(), key=lambda item: bool(item[1].experts)):
        data, weight = config.input(layer.operation, 0), layer.quantizer(config)
        assert weight is not None
        scheme = {"weights": _arguments(weight.spec), "input_activations": data and _arguments(data.spec)}
        schemes[json.dumps(scheme | {"format": _layout(weight.spec, data)}), bool(layer.experts)].append(name)
    is_mixed = sum(not of_experts for _, of_experts in schemes) > 1
    groups = [
        {"targets": [compressed_experts.TARGET] if of_experts else _in_both(graph, names) if is_mixed else ["Linear"]}
        | json.loads(text)
        for (text, of_experts), names in schemes.items()
    ]
    layouts = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": layouts.pop() if len(layouts) == 1 else "mixed-precision",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": _in_both(graph, [name for name in origin.linear_layers(graph, every=True) if name not in layers]),
    }


def _in_both(graph: Graph, layers: list[str]) -> list[str]:
    """transformers knows layers by their names in its module, and vLLM by those in the checkpoint."""
    renamed = origin.Origin.of(graph).renamed
    own = [renamed.get(f"{name}.weight", name).removesuffix(".weight") for name in layers]
    return list(dict.fromkeys([*layers, *own]))


def _tensors(
    graph: Graph, config: QuantConfig, parameters: Mapping[str, origin.Parameter]
) -> Iterator[tuple[str, Tensor]]:
    """Under the checkpoint's own names, which every runtime knows."""
    dtype, renamed = origin.stored_type(graph), origin.Origin.of(graph).renamed
    skeleton = cache(origin.model_of(graph, _USER).skeleton)
    for name, parameter in parameters.items():
        if (weight := parameter.quantizer(config)) and parameter.experts:
            for own, codes, scale in compressed_experts.one_by_one(graph, parameter, weight, skeleton()):
                for part, tensor in _linear(codes, scale, scale, weight.spec, None).items():
                    yield own.removesuffix("weight") + part, shards.narrowed(tensor, dtype)
            continue
        if weight:
            parts = _linear(*parameter.coded(graph, weight), weight.spec, config.input(parameter.operation, 0))
        else:
            parts = {"weight": parameter.value(graph)}
        own = renamed.get(name, name)
        for part, tensor in parts.items():
            yield own if part == "weight" else own.removesuffix("weight") + part, shards.narrowed(tensor, dtype)
        release(parameter.value(graph))
    for name, tensor in origin.unused_parameters(graph):
        yield renamed.get(name, name), shards.narrowed(tensor, dtype)


def _linear(
    codes: Tensor, scale: Tensor, zero_point: Tensor, spec: QuantSpec, data: Quantizer | None
) -> dict[str, Tensor]:
    shape = (1,) if spec.granularity == "tensor" else (len(codes), -1)
    parts = {"weight_scale": scale.reshape(shape)}
    if data and data.scale is not None:
        parts["input_scale"] = data.scale.detach().cpu().reshape(1)
    if _layout(spec, data) != "pack-quantized":
        return parts | {"weight": codes}
    shift = 1 << (spec.bits - 1) if spec.signed else 0  # packed codes are unsigned
    parts |= {"weight_packed": _packed(codes.short() + shift, spec.bits), "weight_shape": torch.tensor(codes.shape)}
    if not spec.symmetric:
        zero_point = zero_point.reshape(shape) + shift
        signed = (zero_point - (1 << (spec.bits - 1))).to(torch.int8)
        parts["weight_zero_point"] = signed if spec.granularity == "tensor" else _packed(zero_point.T, spec.bits).T
    return parts


def _packed(rows: Tensor, bits: int) -> Tensor:
    """Each row in 32-bit words."""
    padded = torch.nn.functional.pad(rows, (0, -rows.shape[1] % (32 // bits)))
    return interleave(padded, bits).contiguous().view(torch.int32)
