"""What a graph remembers of the model that it was captured from, so that its weights can be written by their names."""

from __future__ import annotations

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qcore import Graph, InputError, Operation, QuantConfig, Quantizer, Result
from qcore.graph import rearranged, stored
from qcore_transformers import earlier, hub, is_model
from qcore_transformers.captured import Captured
from qcore_transformers.credit import Credit, read_credit
from qcore_transformers.gguf_model import open_model
from qcore_transformers.pretrained import Loaded, Pretrained

#: This plugin's key in `Graph.metadata`.
_KEY = "transformers"
#: The start of the names of those attachments that are no files, but the bytes of parameters that the graph lacks.
_UNUSED = ".unused/"

Sites = dict[str, tuple[str, int, bool]]


@dataclass(frozen=True)
class Origin:
    """The record that a graph keeps. The model's files are its attachments, so nothing here says where they lay."""

    #: The type that the model's config names for its weights.
    type: str | None
    #: For each parameter, the operation that reads it, as which input, and whether transposed.
    sites: Sites
    #: The type and shape of each parameter that no operation reads as it is; None if an older run lacks it.
    unused: Mapping[str, tuple[str, list[int]] | None]
    #: For each parameter that a checkpoint leaves out, the one that it shares its values with.
    ties: dict[str, str]
    #: For each Linear layer, whether it runs and is not a language model's head.
    linear: dict[str, bool]
    #: A digest of all in the graph that is not a parameter.
    structure: str
    #: For each parameter that holds the matrices of experts, their number.
    experts: dict[str, int] = field(default_factory=dict)
    #: The checkpoint's name for each parameter that transformers renames as it loads.
    renamed: dict[str, str] = field(default_factory=dict)
    #: The method that the checkpoint was published in, such as "mxfp4", if not in floats.
    published_in: str = ""
    #: The fields of its `Credit`.
    credit: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, graph: Graph) -> Origin:
        if "name" in graph.metadata[_KEY]:
            _migrate(graph)
        return cls(**graph.metadata[_KEY])

    def store(self, graph: Graph) -> None:
        graph.metadata[_KEY] = asdict(self)

    def parameters(self, graph: Graph) -> dict[str, Parameter] | None:
        """By name, unless a pass has changed more of the graph than their values."""
        if _structure(graph, self.sites) != self.structure:
            return None
        return {
            name: Parameter(name, graph[operation], index, transposed, self.experts.get(name, 0))
            for name, (operation, index, transposed) in self.sites.items()
        }


@dataclass(frozen=True)
class Parameter:
    """One of the module's parameters, and the input of the graph that holds it."""

    name: str
    operation: Operation
    index: int
    #: Whether the graph holds it transposed.
    transposed: bool
    #: How many matrices of experts the graph holds one below the other; 0 for any other parameter.
    experts: int = 0

    def value(self, graph: Graph) -> Tensor:
        """As the module holds it. It may be `Deferred`."""
        return rearranged(graph.constants[self.operation.inputs[self.index]], self._as_in_module)

    def shape(self, graph: Graph) -> torch.Size:
        return self.value(graph).shape

    def _as_in_module(self, tensor: Tensor) -> Tensor:
        if self.experts and tensor.ndim:
            tensor = tensor.unflatten(0, (self.experts, -1))
        return tensor.mT if self.transposed and tensor.ndim > 1 else tensor

    def quantizer(self, config: QuantConfig) -> Quantizer | None:
        return config.input(self.operation, self.index)

    def coded(self, graph: Graph, quantizer: Quantizer) -> tuple[Tensor, Tensor, Tensor]:
        """The codes, scales and zero points of a matrix, turned as the module holds it."""
        if quantizer.scale is None:
            raise InputError(f'"{self.name}" has no scale yet: calibrate it before the export')
        scale = quantizer.scale.detach().cpu()
        zero_point = torch.zeros_like(scale) if quantizer.zero_point is None else quantizer.zero_point.detach().cpu()
        codes = quantizer.encode(graph.constants[self.operation.inputs[self.index]])
        return self._as_in_module(codes), self._as_in_module(scale), self._as_in_module(zero_point)

    def equals(self, other: Parameter, graph: Graph, config: QuantConfig) -> bool:
        """Whether a file can store the two as one."""
        first, second = self.quantizer(config), other.quantizer(config)
        if first is None or second is None:
            return first is second and self.value(graph).equal(other.value(graph))
        same_format = (first.spec.format, first.spec.bits) == (second.spec.format, second.spec.bits)
        return same_format and all(map(torch.equal, self.coded(graph, first), other.coded(graph, second)))


def traced_sites(graph: Graph, tensors: Mapping[str, Tensor]) -> Sites:
    """Where each parameter went, which its memory tells. A tied one goes to the layer of each of its names."""
    readers, sites = defaultdict(list), {}
    for operation in graph.walk():
        for index, name in enumerate(operation.inputs):
            if name in graph.constants:
                readers[graph.constants[name].data_ptr()].append((operation, index))
    for name, tensor in tensors.items():
        layer, found = name.rpartition(".")[0], readers[tensor.data_ptr()]
        own = [reader for reader in found if f"{reader[0].name}.".startswith(f"{layer}.")]
        for operation, index in (own or found)[:1]:
            sites[name] = operation.name, index, graph.constants[operation.inputs[index]].stride() != tensor.stride()
    return sites


def remember(graph: Graph, model: Pretrained, loaded: Loaded, sites: Sites, experts: Mapping[str, int]) -> None:
    module = loaded.module
    unused = {
        name: tensor for name, tensor in loaded.tensors.items() if name not in sites and name not in loaded.absent
    }
    head = module.get_output_embeddings()
    linear = {name: layer for name, layer in module.named_modules() if isinstance(layer, torch.nn.Linear)}
    multiplied = {name for name, (operation, _, _) in sites.items() if not graph[operation].domain}
    graph.attachments = dict(model.files)
    if model.adapter or model.quantization:  # an adapter may have brought another head
        settings = model.settings | {"architectures": [type(module).__name__]}
        graph.attachments[hub.CONFIG] = json.dumps(settings, indent=2).encode()
    Origin(
        type=model.settings.get("dtype", model.settings.get("torch_dtype")),
        sites=sites,
        unused=_attach(graph, unused),
        ties=dict(module.all_tied_weights_keys),
        linear={name: layer is not head and f"{name}.weight" in multiplied for name, layer in linear.items()},
        structure=_structure(graph, sites),
        experts=dict(experts),
        renamed=dict(loaded.renamed),
        published_in=model.quantization.get("quant_method", ""),
        credit=asdict(credit_of(model.graph) if isinstance(model, Captured) else read_credit(model.name)),
    ).store(graph)


def _attach(graph: Graph, unused: Mapping[str, Tensor]) -> dict[str, tuple[str, list[int]]]:
    """Keep parameters for a folder that must hold them all. They are views, so a vision tower stays on disk."""
    kinds = {}
    for name, tensor in zip(unused, map(stored, unused.values()), strict=True):
        graph.attachments[_UNUSED + name] = tensor.flatten().view(torch.uint8).numpy().data
        kinds[name] = str(tensor.dtype).removeprefix("torch."), list(tensor.shape)
    return kinds


def _migrate(graph: Graph) -> None:
    """From a saved run of format 2, which holds the model's path or name in place of its files."""
    noted = dict(graph.metadata[_KEY])
    model, unused = earlier.find(graph, noted.pop("name")), noted.pop("unused")
    if found := Origin(**noted, unused={}).parameters(graph):
        earlier.check_config(graph, model, {name: parameter.value(graph) for name, parameter in found.items()})
    # Only a file of parameters needs the unused ones, and a saved run must not let the model's own code load them.
    state = model.module().state_dict() if found and unused and not model.has_own_code else {}
    graph.attachments.update(model.files)
    attached = _attach(graph, {name: state[name] for name in unused if name in state})
    Origin(**noted, unused=dict.fromkeys(unused) | attached).store(graph)


def _structure(graph: Graph, sites: Mapping[str, Any]) -> str:
    digest, held = hashlib.sha256(), {(operation, index) for operation, index, _ in sites.values()}
    held_names = {graph[operation].input(index) for operation, index in held if operation in graph}
    for operation in graph.walk():
        digest.update(f"{operation.name} {operation.kind}".encode())
        for name in operation.inputs:
            if name in graph.constants and name not in held_names:
                digest.update(graph.constants[name].numpy().tobytes())
    return digest.hexdigest()


def is_known(graph: Graph) -> bool:
    """Whether the graph is of a model from transformers."""
    return _KEY in graph.metadata


def credit_of(graph: Graph) -> Credit:
    return Credit(**Origin.of(graph).credit) if is_known(graph) else Credit()


def files(graph: Graph) -> dict[str, bytes]:
    """Those that travel with the model."""
    if is_known(graph):
        Origin.of(graph)  # an older run gets them here
    return {name: bytes(content) for name, content in graph.attachments.items() if not name.startswith(_UNUSED)}


def model_of(source: Any, user: str) -> Pretrained:
    """The model behind a name, a graph or a result. Its own code may not run: a saved run must not allow that."""
    graph = source.graph if isinstance(source, Result) else source
    if isinstance(graph, Graph) and is_known(graph):
        return Captured(graph.name, graph=graph, attached=files(graph))
    if not is_model(source):
        if isinstance(source, str | os.PathLike) and not Path(source).expanduser().exists():
            raise InputError(
                f'{user} needs a model from transformers, but "{source}" does not exist here; '
                "a name on the Hugging Face Hub is written as owner/name, with no address or other slash"
            )
        raise InputError(
            f"{user} needs a model from transformers; give its name on the Hugging Face Hub, or its folder"
        )
    return open_model(source)


def parameters(graph: Graph, user: str) -> dict[str, Parameter]:
    """By name, for a file that holds nothing else."""
    model_of(graph, user)
    if (found := Origin.of(graph).parameters(graph)) is None:
        raise InputError(
            f"{user} stores only the model's own parameters, but a pass has changed more than those. Quantize the "
            "model from its name with this backend, and leave out any pass that adds or rewrites operations"
        )
    return found


def ties(graph: Graph, among: Mapping[str, Parameter]) -> dict[str, str]:
    """For each parameter that a checkpoint leaves out, the one that it shares its values with."""
    return {name: source for name, source in Origin.of(graph).ties.items() if name in among and source in among}


def unused_parameters(graph: Graph) -> Iterator[tuple[str, Tensor]]:
    for name, kind in Origin.of(graph).unused.items():
        if kind is None:
            raise InputError(f'this run was saved by an earlier qcore, without "{name}"; quantize the model again')
        dtype, shape = kind
        content = torch.from_numpy(np.frombuffer(graph.attachments[_UNUSED + name], np.uint8).copy())
        yield name, content.view(getattr(torch, dtype)).reshape(shape)


def linear_layers(graph: Graph, *, every: bool = False) -> list[str]:
    """The names of the Linear layers; unless `every`, without a language model's head and those that never run."""
    return [name for name, is_inner in Origin.of(graph).linear.items() if is_inner or every]


def stored_type(graph: Graph) -> torch.dtype:
    """The type that transformers loads the model in by default."""
    return {"float16": torch.float16, "bfloat16": torch.bfloat16}.get(Origin.of(graph).type or "", torch.float32)


def refuse_corrections(config: QuantConfig, user: str) -> None:
    if config.corrections:
        raise InputError(f'{user} has no place for the bias that a pass gave "{next(iter(config.corrections))}"')
