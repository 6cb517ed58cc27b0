"""What a graph remembers of the model that it was captured from, so that its weights can be written by their names."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qcore import Graph, InputError, Operation, QuantConfig, Quantizer, Result
from qcore_transformers import hub, is_model
from qcore_transformers.pretrained import Pretrained

#: This plugin's key in `Graph.metadata`.
KEY = "transformers"


@dataclass(frozen=True)
class Parameter:
    """One of the module's parameters, and the input of the graph that holds it."""

    name: str
    operation: Operation
    index: int
    #: Whether the graph holds it transposed.
    transposed: bool

    def value(self, graph: Graph) -> Tensor:
        """As the module holds it."""
        constant = graph.constants[self.operation.inputs[self.index]]
        return constant.T if self.transposed else constant

    def quantizer(self, config: QuantConfig) -> Quantizer | None:
        return config.input(self.operation, self.index)

    def coded(self, graph: Graph, quantizer: Quantizer) -> tuple[Tensor, Tensor, Tensor]:
        """The codes, scales and zero points of a matrix, turned as the module holds it."""
        if quantizer.scale is None:
            raise InputError(f'"{self.name}" has no scale yet: calibrate it before the export')
        scale = quantizer.scale.detach().cpu()
        zero_point = torch.zeros_like(scale) if quantizer.zero_point is None else quantizer.zero_point.detach().cpu()
        codes = quantizer.encode(graph.constants[self.operation.inputs[self.index]])
        return (codes.t(), scale.t(), zero_point.t()) if self.transposed else (codes, scale, zero_point)

    def equals(self, other: Parameter, graph: Graph, config: QuantConfig) -> bool:
        """Whether a file can store the two as one."""
        first, second = self.quantizer(config), other.quantizer(config)
        if first is None or second is None:
            return first is second and self.value(graph).equal(other.value(graph))
        same_format = (first.spec.format, first.spec.bits) == (second.spec.format, second.spec.bits)
        return same_format and all(map(torch.equal, self.coded(graph, first), other.coded(graph, second)))


def remember(graph: Graph, model: Pretrained, module: Any) -> None:
    """Note where each parameter went, which its memory tells. A tied one goes to the layer of each of its names."""
    readers = defaultdict(list)
    for operation in graph.walk():
        for index, name in enumerate(operation.inputs):
            if name in graph.constants:
                readers[graph.constants[name].data_ptr()].append((operation, index))
    sites, unused = {}, []
    for name, tensor in module.state_dict().items():
        layer, found = name.rpartition(".")[0], readers[tensor.data_ptr()]
        own = [reader for reader in found if f"{reader[0].name}.".startswith(f"{layer}.")]
        if not found:
            unused.append(name)
        for operation, index in (own or found)[:1]:
            sites[name] = [operation.name, index, graph.constants[operation.inputs[index]].stride() != tensor.stride()]
    head = module.get_output_embeddings()
    linear = {name: layer for name, layer in module.named_modules() if isinstance(layer, torch.nn.Linear)}
    graph.metadata[KEY] = {
        "name": model.name,
        "type": model.settings.get("dtype", model.settings.get("torch_dtype")),
        "sites": sites,
        "unused": unused,
        "ties": dict(module.all_tied_weights_keys),
        "linear": {name: layer is not head and f"{name}.weight" in sites for name, layer in linear.items()},
        "structure": _structure(graph, sites),
    }


def _structure(graph: Graph, sites: Mapping[str, Any]) -> str:
    """A digest of all that is not a parameter."""
    digest, held = hashlib.sha256(), {(operation, index) for operation, index, _ in sites.values()}
    held_names = {graph[operation].input(index) for operation, index in held if operation in graph}
    for operation in graph.walk():
        digest.update(f"{operation.name} {operation.kind}".encode())
        for name in operation.inputs:
            if name in graph.constants and name not in held_names:
                digest.update(graph.constants[name].numpy().tobytes())
    return digest.hexdigest()


def model_of(source: Any, user: str) -> Pretrained:
    """The model behind a name, a graph or a result. Its own code may not run: a saved run must not allow that."""
    graph = source.graph if isinstance(source, Result) else source
    if isinstance(graph, Graph) and KEY in graph.metadata:
        return Pretrained(graph.metadata[KEY]["name"])
    if not is_model(source):
        raise InputError(
            f"{user} needs a model from transformers; give its name on the Hugging Face Hub, or its folder"
        )
    return Pretrained(hub.full_name(source))


def parameters(graph: Graph, user: str) -> dict[str, Parameter]:
    """By name, for a file that holds nothing else."""
    model_of(graph, user)
    noted = graph.metadata[KEY]
    if _structure(graph, noted["sites"]) != noted["structure"]:
        raise InputError(
            f"{user} stores only the model's own parameters, but a pass has changed more than those. Quantize the "
            "model from its name with this backend, and leave out any pass that adds or rewrites operations"
        )
    return {name: Parameter(name, graph[site[0]], *site[1:]) for name, site in noted["sites"].items()}


def unused_parameters(graph: Graph) -> list[str]:
    return list(graph.metadata[KEY]["unused"])


def ties(graph: Graph) -> dict[str, str]:
    """For each parameter that a checkpoint leaves out, the one that it shares its values with."""
    return dict(graph.metadata[KEY]["ties"])


def linear_layers(graph: Graph, *, every: bool = False) -> list[str]:
    """The names of the Linear layers; unless `every`, without a language model's head and those that never run."""
    return [name for name, is_inner in graph.metadata[KEY]["linear"].items() if is_inner or every]


def stored_type(graph: Graph) -> torch.dtype:
    """The type that transformers loads the model in by default."""
    return {"float16": torch.float16, "bfloat16": torch.bfloat16}.get(graph.metadata[KEY]["type"], torch.float32)


def refuse_corrections(config: QuantConfig, user: str) -> None:
    if config.corrections:
        raise InputError(f'{user} has no place for the bias that a pass gave "{next(iter(config.corrections))}"')
