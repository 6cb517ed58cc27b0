"""One call of a hollow module on a few tokens, to see in which order it uses its blocks and its matrices.

Random numbers stand in for the layers' results, so no matrix is read.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from qcore_transformers.capture import whole_call
from qcore_transformers.modules import experts
from qcore_transformers.modules.hollow import Hollow, Runner, Use


@dataclass(frozen=True, eq=False)
class Seen:
    """A tensor at one moment. The same tensor gives the same object, until it is changed in place."""

    value: Tensor


@dataclass(frozen=True)
class Product:
    use: Use
    operands: list[Seen]
    result: Seen


@dataclass
class Part:
    """A block, or a child of one, with the layers and parts that ran in it."""

    name: str
    enter: Seen | None = None
    steps: list[Product | Part] = field(default_factory=list)
    leave: Seen | None = None
    #: The length of the tuple that it returns, or 0 for a tensor.
    length: int = 0
    #: Whether it gives later code more than its first result, so that it can never be skipped.
    has_effects: bool = False


class Survey(Runner):
    """`steps` are what ran at the top level, and `results` the module's outputs."""

    def __init__(
        self, hollow: Hollow, weights: Mapping[str, Tensor], feed: Mapping[str, Tensor], in_float: Collection[str]
    ) -> None:
        self._hollow, self._weights, self._in_float = hollow, weights, in_float
        self._generator = torch.Generator().manual_seed(0)
        self._seen: dict[tuple[int, int], tuple[Tensor, Seen]] = {}
        self._open = [Part("")]
        #: By identity, the further results of parts, each with the part.
        self._further: dict[int, tuple[Tensor, Part]] = {}
        self._uses = Counter[str]()
        self._layers: set[str] = set()
        self.inputs = {name: self._see(value) for name, value in feed.items()}
        with torch.no_grad(), hollow.run_by(self, torch.device("cpu")) as module:
            self.results = {name: self._see(value) for name, value in whole_call(module, feed).items()}
        self.steps = self._open[0].steps

    @classmethod
    def of(cls, hollow: Hollow, weights: Mapping[str, Tensor], feed: Mapping[str, Tensor]) -> Survey:
        """A matrix is a layer if the code uses it once in a call, and if it is no router."""
        first = cls(hollow, weights, feed, in_float := _left_to_the_module(hollow))
        reused = {name for name in first._layers if first._uses[name] > 1}
        return cls(hollow, weights, feed, in_float | reused) if reused else first

    def _see(self, tensor: Tensor) -> Seen:
        key = id(tensor), tensor._version
        if key not in self._seen:
            self._seen[key] = tensor, Seen(tensor.clone())
        return self._seen[key][1]

    def value(self, name: str) -> Tensor:
        self._uses[name] += 1
        return self._weights[name]

    def product(self, use: Use, operands: Sequence[Tensor], compute: Callable[[], Tensor]) -> Tensor:
        if use.weight in self._in_float:
            return compute()
        self._uses[use.weight] += 1
        self._layers.add(use.weight)
        shape = self._hollow.shapes[use.weight]
        channels = shape[-1 if use.inputs_first or use.kind == "Gather" else -2]
        rows = operands[0].shape[:-1] if use.kind == "MatMul" else operands[use.kind == experts.KIND].shape
        result = torch.randn(*rows, channels, generator=self._generator)
        self._open[-1].steps.append(Product(use, [self._see(value) for value in operands], self._see(result)))
        return result

    def part(self, name: str, hidden: Any, others: list[Any], forward: Callable[[Any], Any]) -> Any:
        for leaf in tree_leaves(others):
            if id(leaf) in self._further:
                self._further[id(leaf)][1].has_effects = True
        tables = [(other, len(other)) for other in others if isinstance(other, MutableMapping)]
        self._open.append(part := Part(name, self._see(hidden) if isinstance(hidden, Tensor) else None))
        result = forward(hidden)
        self._open.pop()
        part.length = len(result) if isinstance(result, tuple | list) else 0
        first, *further = result if part.length else [result]
        if not (part.steps and part.enter and isinstance(first, Tensor)):
            self._open[-1].steps += part.steps
            return result
        part.leave, part.has_effects = self._see(first), any(len(table) != size for table, size in tables)
        self._further |= {id(leaf): (leaf, part) for leaf in tree_leaves(further) if isinstance(leaf, Tensor)}
        self._open[-1].steps.append(part)
        return result


def _left_to_the_module(hollow: Hollow) -> set[str]:
    """Routers and gates, whose errors change the choice of experts; and experts that run only if they are chosen."""
    names = set()
    for path, module in hollow.module.named_modules():
        if path.endswith(".experts"):
            is_list = isinstance(module, torch.nn.ModuleList)
            count = len(module) if is_list else next(module.parameters()).shape[0]
            for name, weight in hollow.module.get_submodule(parent := path.rpartition(".")[0]).named_parameters():
                if is_list if name.startswith("experts.") else weight.ndim == 2 and len(weight) in (1, count):
                    names.add(f"{parent}.{name}")
    return names
