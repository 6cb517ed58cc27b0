"""From a survey to a graph: a layer for each matrix, and a `Call` wherever the module's code makes a layer's input."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from qcore import Graph, Operation, ValueType
from qcore.graph import Deferred, rearranged
from qcore_transformers.capture import Axes
from qcore_transformers.modules import experts, replay
from qcore_transformers.modules.hollow import Hollow
from qcore_transformers.modules.survey import Part, Product, Seen, Survey

#: A parameter of one of a list of experts. Which of them run depends on the input.
_LISTED_EXPERT = re.compile(r"(.*\.experts\.)\d+\.")


class Unfaithful(Exception):
    """The module's code computes something else when it is run piece by piece."""


def outline_of(hollow: Hollow, weights: Mapping[str, Tensor], feed: Mapping[str, Tensor], axes: Axes) -> Outline:
    survey = Survey.of(hollow, weights, feed)
    if not any(isinstance(step, Part) for step in survey.steps):
        raise Unfaithful("it has no list of blocks")
    try:
        return Outline(hollow, weights, survey, axes, sums=True)
    except Unfaithful:  # its branches lie side by side
        return Outline(hollow, weights, survey, axes, sums=False)


class Outline:
    """Each `Call` is tried as it is added, on the survey's values. With `sums`, residual additions are operations."""

    def __init__(
        self, hollow: Hollow, weights: Mapping[str, Tensor], survey: Survey, axes: Axes, *, sums: bool
    ) -> None:
        self._hollow, self._weights, self._sums = hollow, weights, sums
        inputs = {name: _type_of(seen.value, axes[name]) for name, seen in survey.inputs.items()}
        self.graph = graph = Graph(inputs, name=type(hollow.module).__name__)
        #: For each parameter, the operation that reads it, as which input, and whether transposed.
        self.sites: dict[str, tuple[str, int, bool]] = {}
        #: The number of matrices in each parameter of experts.
        self.experts: dict[str, int] = {}
        self._names = {seen: name for name, seen in survey.inputs.items()}
        #: What a `Call` is given, by point.
        self._known: dict[str, Seen] = dict(survey.inputs)
        self._feed = {name: seen.value for name, seen in survey.inputs.items()}
        self._entered: list[str] = []
        self._parts = graph.metadata[replay.PARTS] = {part.name: part.length for part in _parts(survey.steps)}
        for step in survey.steps:
            self._add(step)
        batch = next(iter(axes.values()))
        self._compute({f"result:{name}": seen for name, seen in survey.results.items()})
        for name, seen in survey.results.items():
            words = batch if seen.value.ndim > 2 and "input_ids" in axes else batch[:1]
            graph.outputs[name] = _type_of(seen.value, words)
            graph.bypass(graph.add("Identity", [self._names[seen]], [name]))
        graph.prune()  # a layer may run and reach no output, as BERT's pooler does
        self.sites = {name: site for name, site in self.sites.items() if site[0] in graph}

    def _add(self, step: Product | Part) -> None:
        if isinstance(step, Product):
            self._add_layer(step)
        elif step.name in self._hollow.blocks:
            self._add_block(step)
        else:
            self._add_part(step, list(self._known))

    def _add_block(self, block: Part) -> None:
        assert block.enter is not None
        self._compute({f"{block.name}:enter": block.enter})
        earlier = [point for point in self._known if point.removesuffix(":leave") not in self._hollow.blocks]
        self._known = {point: self._known[point] for point in earlier} | {f"{block.name}:enter": block.enter}
        self._add_part(block, earlier)

    def _add_part(self, part: Part, earlier: list[str]) -> None:
        """Afterwards its result alone stands for it, beside the `earlier` points."""
        assert part.leave is not None
        self._entered.append(part.name)
        factor = _residual_factor(part) if self._sums and part.name in self._hollow.blocks else None
        for step in part.steps:
            self._add(step)
            if factor is not None and isinstance(step, Part) and _is_addend(step, part):
                self._add_to_input(part, step, factor)
        if factor is not None:
            self._names[part.leave] = self._names[self._known[f"{part.name}:enter"]]
        if not any(inner.has_effects for inner in _parts([part])):
            self._compute({f"{part.name}:leave": part.leave})
            self._entered.remove(part.name)
            self._known = {point: self._known[point] for point in earlier} | {f"{part.name}:leave": part.leave}

    def _add_to_input(self, block: Part, branch: Part, factor: float) -> None:
        """From here on the block starts from the sum, and the branch gives zeros."""
        start, addend = self._known[f"{block.name}:enter"], self._known.pop(f"{branch.name}:leave")
        name = self._names[addend]
        if factor != 1:
            (name,) = self.graph.add("Mul", [name, torch.tensor(factor)], name=f"{branch.name}.scaled").outputs
        total = self._known[f"{block.name}:enter"] = Seen(start.value + addend.value * factor)
        (self._names[total],) = self.graph.add("Add", [self._names[start], name], name=f"{branch.name}.added").outputs

    def _add_layer(self, product: Product) -> None:
        use, graph = product.use, self.graph
        points = (f"{use.layer}:{end}" for end in replay.OPERANDS)
        self._compute(dict(zip(points, product.operands, strict=False)))
        (x, *routing), weight = (self._names[seen] for seen in product.operands), self._weights[use.weight]
        if use.kind == "Gather":
            graph.constants[use.weight] = weight
            operation, site = graph.add("Gather", [use.weight, x], name=use.layer), (0, False)
        elif use.kind == "MatMul":
            graph.constants[use.weight] = weight if use.inputs_first else weight.t()
            operation, site = graph.add("MatMul", [x, use.weight], name=use.layer), (1, not use.inputs_first)
        else:
            count = self.experts[use.weight] = len(weight)
            turned = rearranged(weight, lambda stack: stack.mT) if use.inputs_first else weight
            graph.constants[use.weight] = rearranged(turned, lambda stack: stack.flatten(0, 1))
            inputs, site = [x, use.weight, *routing], (1, use.inputs_first)
            sizes: dict[str, Any] = {"experts": count, "choices": product.operands[1].value.shape[1]}
            operation = graph.add(experts.TYPE, inputs, name=use.layer, domain=experts.DOMAIN, **sizes)
        self.sites[use.weight] = operation.name, *site
        if use.bias:
            operation = graph.add("Add", [operation.outputs[0], use.bias], name=f"{use.layer}.biased")
            self._hold(operation, [use.bias])
        self._names[product.result] = operation.outputs[0]
        self._known[f"{use.layer}:output"] = product.result

    def _compute(self, points: Mapping[str, Seen]) -> None:
        """Add a `Call` for those of these values that the graph lacks."""
        wanted = {point: seen for point, seen in points.items() if seen not in self._names}
        if not wanted:
            return
        parameters, entered = self._try(wanted), list(self._entered)
        inputs = [*(self._names[seen] for seen in self._known.values()), *parameters]
        attributes = {"given": [*self._known, *parameters], "wanted": list(wanted), "entered": entered}
        operation = Operation(replay.TYPE, tuple(inputs), tuple(wanted), attributes, min(wanted), experts.DOMAIN)
        self._hold(self.graph.insert(operation), parameters)
        self._names |= {seen: point for point, seen in wanted.items()}

    def _try(self, wanted: Mapping[str, Seen]) -> list[str]:
        """The parameters that it takes to compute them."""
        known = {point: seen.value for point, seen in self._known.items()}
        trial = _Trial(self._weights, known, list(wanted), self._entered, self._parts)
        with torch.no_grad():
            found = trial.run(self._hollow, self._feed, torch.device("cpu"))
        for (point, seen), value in zip(wanted.items(), found, strict=True):
            if not _is_close(value, seen.value):
                raise Unfaithful(point)
        lists = tuple({match[1] for name in trial.used if (match := _LISTED_EXPERT.match(name))})
        return list(dict.fromkeys([*trial.used, *(name for name in self._weights if lists and name.startswith(lists))]))

    def _hold(self, operation: Operation, parameters: Sequence[str]) -> None:
        for name in parameters:
            if name not in self.sites:
                value = self._weights[name]
                self.graph.constants[name] = value.load() if isinstance(value, Deferred) and value.ndim < 2 else value
                self.sites[name] = operation.name, operation.inputs.index(name), False


class _Trial(replay.Replay):
    def __init__(
        self,
        weights: Mapping[str, Tensor],
        known: Mapping[str, Tensor],
        wanted: Sequence[str],
        entered: Sequence[str],
        parts: Mapping[str, int],
    ) -> None:
        super().__init__(known, wanted, entered, parts)
        self._weights = weights
        self.used: list[str] = []

    def value(self, name: str) -> Tensor:
        self.used.append(name)
        return self._weights[name]


def _parts(steps: Sequence[Product | Part]) -> Iterator[Part]:
    for step in steps:
        if isinstance(step, Part):
            yield step
            yield from _parts(step.steps)


def _is_addend(branch: Part, block: Part) -> bool:
    return bool(branch.leave and block.leave and branch.leave.value.shape == block.leave.value.shape)


def _residual_factor(block: Part) -> float | None:
    """The factor on its branches, if a block only adds those to its input."""
    branches = [part.leave.value for part in _parts(block.steps) if part.leave and _is_addend(part, block)]
    assert block.enter is not None
    assert block.leave is not None
    start, end = block.enter.value, block.leave.value
    if not branches or start.shape != end.shape or any(part.has_effects for part in _parts([block])):
        return None
    total = torch.stack(branches).sum(0).double()
    factor = float(f"{((end - start) * total).sum() / total.square().sum():.5g}")
    return factor if _is_close(start + factor * total.float(), end) else None


def _is_close(found: Tensor, expected: Tensor) -> bool:
    if found.shape != expected.shape:
        return False
    size = float(expected.nan_to_num(0, 0, 0).abs().max()) if expected.is_floating_point() else 0
    return found.allclose(expected, rtol=0, atol=1e-4 * size, equal_nan=True)


def _type_of(value: Tensor, words: Sequence[str | None]) -> ValueType:
    """`words` name those of the first axes that stay open."""
    return ValueType(value.dtype, tuple(word or size for word, size in zip_longest(words, value.shape)))
