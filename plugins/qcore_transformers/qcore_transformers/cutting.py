"""Cutting a model into two graphs: an encoder and a decoder as optimum runs them, or the towers of CLIP."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from qcore import Graph, Operation, QuantConfig, Runner, ValueType
from qcore.graph import Body
from qcore.onnx import OnnxRunner
from qcore_transformers.capture import ENCODED, PAST, PRESENT

_HIDDEN, _HAS_PAST = "last_hidden_state", "use_cache_branch"
#: What the decoder's own graph calls the values that it reads.
_RENAMED = {
    ENCODED: "encoder_hidden_states",
    "attention_mask": "encoder_attention_mask",
    "decoder_input_ids": "input_ids",
}


def encoder_of(whole: Graph) -> Graph:
    graph = whole.copy()
    graph.outputs = {ENCODED: whole.outputs[ENCODED]}
    # The capture takes the size of the batch from any input.
    for name in graph.inputs:
        if name.startswith(("decoder_", PAST)):
            graph.replace_uses(name, next(iter(graph.inputs)))
    _prune(graph)
    last = graph.producer(ENCODED)
    assert last is not None
    graph.rewire(last, outputs=[_HIDDEN if name == ENCODED else name for name in last.outputs])
    graph.outputs = {_HIDDEN: whole.outputs[ENCODED]}
    return graph


def decoder_of(whole: Graph) -> Graph:
    """One graph for the first step and for the later ones, so that its weights are stored once."""
    graph = whole.copy()
    graph.inputs[ENCODED] = graph.outputs.pop(ENCODED)
    last = graph.producer(ENCODED)
    assert last is not None
    graph.remove(last)
    graph.replace_uses(next(iter(graph.inputs)), ENCODED)  # for the sizes that the two share
    _prune(graph)
    for old, new in _RENAMED.items():
        if old in graph.inputs:
            graph.replace_uses(old, new)
            graph.inputs[new] = graph.inputs.pop(old)
    _reuse_cross_attention(graph)
    return graph


def tower_of(output: str, whole: Graph) -> Graph:
    graph = whole.copy()
    graph.outputs = {output: whole.outputs[output]}
    _prune(graph)
    return graph


def _prune(graph: Graph) -> None:
    graph.prune()
    graph.inputs = {name: kind for name, kind in graph.inputs.items() if graph.is_used(name)}


def _reuse_cross_attention(graph: Graph) -> None:
    """Compute the keys and values of the encoder's output on the first step, and take them as inputs after it."""
    caches = {name.replace(PRESENT, PAST): name for name in graph.outputs if name.startswith(PRESENT)}
    graph.inputs = {name: kind for name, kind in graph.inputs.items() if name not in caches}
    graph.inputs |= {past: replace(graph.outputs[name], shape=_cache_axes(name)) for past, name in caches.items()}
    graph.inputs[_HAS_PAST] = ValueType(torch.bool, (1,))
    for past, name in caches.items():
        if ".encoder." not in name:
            continue
        _read_through(graph, name)
        steps = _only_for(graph, name)
        kind = ValueType(torch.float32)
        computed, kept = graph.unique_name(f"{name}_computed"), graph.unique_name(f"{name}_kept")
        graph.rewire(steps[-1], outputs=[computed])
        first, later = Body({}, {computed: kind}), Body({}, {kept: kind})
        graph.add("If", [_HAS_PAST], [name], after=steps[-1], then_branch=later, else_branch=first)
        graph.add("Identity", [past], [kept], into=later)
        marker = graph.add("Identity", [], [], into=first)
        for step in steps:
            graph.move(step, before=marker)
        graph.remove(marker)


def _cache_axes(name: str) -> tuple[str, ...]:
    """For the first step's empty cache, optimum guesses the size of a head, at times wrongly, so all axes are open.

    Each has a name, as transformers.js in a browser takes one without for 2³² - 1 long.
    """
    length = "encoder_sequence_length" if ".encoder." in name else "past_decoder_sequence_length"
    return "batch_size", "heads", length, "head_size"


def _read_through(graph: Graph, cached: str) -> None:
    """Part two merged Transposes again, as the one that attention reads goes around the cache."""
    first = graph.producer(cached)
    if first is None or first.kind != "Transpose":
        return
    for merged in graph.consumers(first.inputs[0]):
        if merged is not first and merged.kind == "Transpose":
            order = [list(first.attributes["perm"]).index(axis) for axis in merged.attributes["perm"]]
            graph.replace(merged, "Transpose", [cached], perm=order)


def _only_for(graph: Graph, value: str) -> list[Operation]:
    """The operation that computes a value, after those that serve nothing else."""
    found = {graph.producer(value)}
    for operation in reversed(graph.operations):
        readers = [reader for name in operation.outputs for reader in graph.consumers(name)]
        if found.issuperset(readers) and not any(map(graph.is_output, operation.outputs)):
            found.add(operation)
    return [operation for operation in graph.operations if operation in found]


@dataclass
class FirstStep(Runner):
    """The outputs of the whole graph for a feed with an empty cache, from the two files."""

    encoder: OnnxRunner
    decoder: OnnxRunner
    runtime: str = "onnxruntime"

    def run(self, feed: Mapping[str, Tensor]) -> dict[str, Any]:
        encoded = self.encoder.run({name: feed[name] for name in self.encoder.interface.inputs})[_HIDDEN]
        values = {_RENAMED[name]: value for name, value in {**feed, ENCODED: encoded}.items() if name in _RENAMED}
        values[_HAS_PAST] = torch.tensor([False])
        empty = feed[f"{PAST}.0.decoder.key"]
        inputs = {name: values.get(name, empty) for name in self.decoder.interface.inputs}
        return self.decoder.run(inputs) | {ENCODED: encoded}

    def close(self) -> None:
        self.encoder.close()
        self.decoder.close()


@dataclass
class Towers(Runner):
    """The outputs of files that share no values."""

    towers: Sequence[OnnxRunner]
    runtime: str = "onnxruntime"

    def run(self, feed: Mapping[str, Tensor]) -> dict[str, Any]:
        outputs: dict[str, Any] = {}
        for tower in self.towers:
            outputs |= tower.run({name: feed[name] for name in tower.interface.inputs})
        return outputs

    def close(self) -> None:
        for tower in self.towers:
            tower.close()


def restricted(config: QuantConfig, graph: Graph) -> QuantConfig:
    """The part of a config that is about the operations of a graph."""
    part = config.copy()
    for port, _ in part.items():
        if port.operation not in graph:
            part.set(port, None)
    part.corrections = {name: shift for name, shift in part.corrections.items() if name in graph}
    return part
