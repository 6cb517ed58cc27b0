"""Which outputs of a model are given back to it at its next step: a recurrent state, or a decoder's cache.

No file says so. A shape that fits is no proof, so the names or the operations must agree with it.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from difflib import SequenceMatcher

from torch import Tensor

from qcore.graph.graph import Graph

_STATE = re.compile(
    r"state(?!s$)|^states$|cache|past|prev|memory|carry|context|hidden(?!_states)"
    r"|(^|_)([hc][nxt]?|cell|mem|r\d[io])\d*(_|$)",
    re.IGNORECASE,
)
_NEXT = re.compile(r"_?(next|new|updated)_?", re.IGNORECASE)
_KEYS_OR_VALUES = re.compile(r"(^|[._])(key|value|kv|k|v)s?($|[._\d])", re.IGNORECASE)
_PAST = re.compile("past|cache", re.IGNORECASE)
#: As transformers names a decoder's cache. The past may be an input of another file.
_PRESENT = re.compile(r"presents?($|[._\d])", re.IGNORECASE)
_RECURRENT = ("LSTM", "GRU", "RNN")
#: For each output of these, the input that takes it at the next step. The first holds the hidden state of all steps.
_INITIAL_STATE = (5, 5, 6)
_OTHER_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum", "Shape")


def recurrent_states(graph: Graph, feed: Mapping[str, object], values: Mapping[str, object]) -> dict[str, str]:
    """For each output that is a state of fixed size, the input that takes it. `values` are the outputs for `feed`."""
    inputs, outputs = _floats(feed, graph.inputs), _floats(values, graph.outputs)
    fitting = [
        (output, given)
        for output, value in outputs.items()
        if not _KEYS_OR_VALUES.search(output)
        for given, state in inputs.items()
        if state.shape == value.shape and _is_state(graph, output, given)
    ]
    # Where several states have one shape, the most alike names go together, and else the order.
    fitting.sort(key=lambda pair: -SequenceMatcher(None, _letters(pair[0]), _letters(pair[1])).ratio())
    states: dict[str, str] = {}
    for output, given in fitting:
        if output not in states and given not in states.values():
            states[output] = given
    is_all_state = len(states) in (len(graph.inputs), len(graph.outputs))
    return {} if is_all_state else states


def is_cache(graph: Graph, name: str, feed: Mapping[str, object], value: Tensor) -> bool:
    """Whether an output is a decoder's keys or values, which it takes again as its past."""
    if _PRESENT.match(name) and value.ndim >= 4:
        return True
    pasts = [given for given, past in _floats(feed, graph.inputs).items() if _could_grow(past, value)]
    if _KEYS_OR_VALUES.search(name) or _PAST.search(name):
        return any(map(_PAST.search, pasts))
    joining = graph.producer(name)
    while joining and joining.kind == "Identity":
        joining = graph.producer(joining.inputs[0])
    if joining is None or joining.kind != "Concat" or joining.inputs[0] not in pasts:
        return False
    shape = graph.inputs[joining.inputs[0]].shape
    return shape is not None and not isinstance(shape[joining.attributes["axis"]], int)


def _floats(values: Mapping[str, object], names: Mapping[str, object]) -> dict[str, Tensor]:
    chosen = {name: values.get(name) for name in names}
    return {name: value for name, value in chosen.items() if isinstance(value, Tensor) and value.is_floating_point()}


def _could_grow(past: Tensor, present: Tensor) -> bool:
    return past.ndim == present.ndim and sum(a != b for a, b in zip(past.shape, present.shape, strict=True)) <= 1


def _letters(name: str) -> str:
    return _NEXT.sub("", name.casefold())


def _is_state(graph: Graph, output: str, given: str) -> bool:
    if (_STATE.search(output) and _STATE.search(given)) or (output != given and _letters(output) == given.casefold()):
        return True
    for value in _origins(graph, output):
        layer = graph.producer(value)
        if layer and layer.kind in _RECURRENT:
            initial = layer.input(_INITIAL_STATE[layer.outputs.index(value)])
            if given in _origins(graph, initial):
                return True
    return False


def _origins(graph: Graph, name: str) -> set[str]:
    """A value and all that it is computed from, as far back as the outputs of layers."""
    seen: set[str] = set()
    pending = [name]
    while pending:
        value = pending.pop()
        operation = graph.producer(value)
        if value not in seen and operation and operation.kind not in (*_RECURRENT, *_OTHER_LAYERS):
            pending += operation.reads
        seen.add(value)
    return seen
