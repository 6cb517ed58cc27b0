"""The operator `transformers.Call`: the module's own code, from the values that are known up to those that are wanted.

It calls the whole module, so masks and positions are made as transformers makes them. Blocks that lie behind are not
run, a layer's result is looked up, and the call ends at the last value that is wanted. A point names a value in a call.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from qcore import Graph, InputError
from qcore_transformers import origin
from qcore_transformers.capture import whole_call
from qcore_transformers.modules.hollow import Hollow, Runner, Use

TYPE = "Call"
#: The key in `Graph.metadata` for the parts that can be skipped: the length of the tuple that each returns, or 0.
PARTS = "transformers.parts"
#: The ends of the points of a layer's operands.
OPERANDS = ("input", "chosen", "shares")

#: The latest modules, by their config. A frontend leaves its own here, as a graph alone may not run a model's code.
_hollows: dict[bytes, Hollow] = {}
_MOST_HOLLOWS = 16


def keep(graph: Graph, hollow: Hollow) -> Hollow:
    _hollows[bytes(graph.attachments["config.json"])] = hollow
    if len(_hollows) > _MOST_HOLLOWS:
        del _hollows[next(iter(_hollows))]
    return hollow


def hollow_of(graph: Graph) -> Hollow:
    known = _hollows.get(bytes(graph.attachments["config.json"]))
    return known or keep(graph, Hollow(origin.model_of(graph, "this run").skeleton(runs=True)))


def kernel(*inputs: Tensor, graph: Graph, given: list[str], wanted: list[str], entered: list[str]) -> Any:
    """`given` has a point or a parameter's name for each input. The parts that are not `entered` are skipped."""
    device = next((value.device for value in inputs if not value.is_cpu), torch.device("cpu"))
    known = {point: value.to(device) for point, value in zip(given, inputs, strict=True)}
    replay = Replay(known, wanted, entered, graph.metadata[PARTS])
    return tuple(replay.run(hollow_of(graph), {name: known[name] for name in graph.inputs}, device))


class _Done(BaseException):
    """Not an `Exception`, which a model's code might catch."""


class Replay(Runner):
    def __init__(
        self, known: Mapping[str, Tensor], wanted: Sequence[str], entered: Collection[str], parts: Mapping[str, int]
    ) -> None:
        self._known, self._wanted, self._entered, self._parts = known, wanted, entered, parts
        self._found: dict[str, Tensor] = {}
        self._blocks: Collection[str] = ()

    def run(self, hollow: Hollow, feed: Mapping[str, Tensor], device: torch.device) -> list[Tensor]:
        self._blocks = hollow.blocks
        with hollow.run_by(self, device) as module, suppress(_Done):
            self._offer({f"result:{name}": value for name, value in whole_call(module, feed).items()})
        if missed := [point for point in self._wanted if point not in self._found]:
            raise InputError(f'on this input, {type(hollow.module).__name__} never computes "{missed[0]}"')
        return [self._found[point] for point in self._wanted]

    def _offer(self, values: Mapping[str, Tensor]) -> None:
        self._found |= {point: value for point, value in values.items() if point in self._wanted}
        if len(self._found) == len(self._wanted):
            raise _Done

    def value(self, name: str) -> Tensor:
        if name not in self._known:
            raise InputError(f'on this input the model uses "{name}" otherwise than on the example')
        return self._known[name]

    def product(self, use: Use, operands: Sequence[Tensor], compute: Callable[[], Tensor]) -> Tensor:
        self._offer({f"{use.layer}:{end}": value for end, value in zip(OPERANDS, operands, strict=False)})
        result = self._known.get(f"{use.layer}:output")
        return compute() if result is None else result.clone()  # the code may change it in place

    def part(self, name: str, hidden: Any, others: list[Any], forward: Callable[[Any], Any]) -> Any:
        if name not in self._parts:
            return forward(hidden)
        self._offer({f"{name}:enter": hidden})
        if name in self._entered:
            start = self._known.get(f"{name}:enter")
            result = forward(hidden if start is None else start.clone())
            self._offer({f"{name}:leave": result[0] if self._parts[name] else result})
            return result
        if (left := self._known.get(f"{name}:leave")) is not None:
            hidden = left.clone()
        elif name not in self._blocks:  # its result is in the block's input already
            hidden = torch.zeros_like(hidden)
        return (hidden, *[None] * (self._parts[name] - 1)) if self._parts[name] else hidden
