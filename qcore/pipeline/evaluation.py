"""The figures of all of a model's outputs, and the choice of what each is held to."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor

from qcore.errors import InputError, first_line, suggest
from qcore.graph.tensors import to_torch
from qcore.pipeline.metric import Claim, Example, Metric, MetricChoice, Values
from qcore.pipeline.recipe import Recipe
from qcore.pipeline.requirement import LARGEST_MARGIN, Requirement
from qcore.pipeline.sqnr import EXACT_DB, Sqnr
from qcore.plugin import options
from qcore.plugin.entries import MetricEntry
from qcore.plugin.registry import Registry


@dataclass
class Evaluation:
    """The `Requirement` of each value, with its figures on the samples that were added."""

    requirements: dict[str, Requirement]
    #: The share of noise that stands for "just good enough", whatever the metric.
    unit: float
    #: Whether the model has a batch axis.
    batched: bool
    #: For each output that is a streaming model's state, the input that takes it at the next step.
    states: dict[str, str] = field(default_factory=dict)

    def add(self, feed: Values, reference: Values, found: Values, samples: Sequence[int]) -> None:
        """One batch's float and quantized values. `samples` numbers its samples; any beyond them only fill it."""
        # A runtime may keep to itself what is not judged, such as a cache.
        if missing := [name for name, required in self.requirements.items() if required.judged and name not in found]:
            raise InputError(f'the quantized model gave no output "{missing[0]}"')
        names = [name for name in self.requirements if name in found]
        reference, found = _on_host(reference, names), _on_host(found, names)
        for name in names:
            self.requirements[name].add(feed, reference, found, samples)

    def try_metrics(self, feed: Values, values: Values, samples: Sequence[int]) -> None:
        """Refuse a metric that cannot compare its value even with itself."""
        values = _on_host(values, self.requirements)
        for name, requirement in self.requirements.items():
            try:
                requirement.add(feed, values, values, samples)
            except (IndexError, RuntimeError) as error:
                raise InputError(
                    f'the metric "{requirement.metric_name}" does not suit "{name}" ({first_line(error)}); '
                    "choose another, or a pattern that leaves this output out"
                ) from error

    def merge(self, other: Evaluation) -> None:
        """Take in the figures of other samples."""
        for name, requirement in self.requirements.items():
            requirement.merge(other.requirements[name])

    def headroom(self, margin: float = LARGEST_MARGIN) -> float:
        """By how many dB the noise could grow before any value fails. Below 0, one does, or may on other samples."""
        return min([EXACT_DB, *(requirement.headroom(margin) for requirement in self.requirements.values())])

    def task_headroom(self) -> float:
        """The same, without the usual floors that only add to the limit of a task."""
        return min([EXACT_DB, *(requirement.task_headroom() for requirement in self.requirements.values())])

    def weakest(self) -> Requirement | None:
        """The float value that is nearest to failing; where nothing is required, the noisiest."""
        floats = [item for item in self.requirements.values() if item.sqnr.is_float and item.sqnr.count]
        return min(floats, key=lambda item: (item.headroom(), not item.judged, item.sqnr.worst), default=None)

    def failures(self) -> list[str]:
        """A sentence for each value that fails."""
        return list(filter(None, (requirement.failure() for requirement in self.requirements.values())))

    def caveats(self) -> list[str]:
        """A sentence for each value whose metric finds the samples lacking."""
        if not any(item.judged for item in self.requirements.values()):
            return ["no output is judged, so the verdict says nothing about accuracy"]
        judged = (item for item in self.requirements.values() if item.judged and item.sqnr.count)
        return [f'for "{item.name}", {item.metric.caveat}' for item in judged if item.metric.caveat]

    @property
    def ruined(self) -> bool:
        """Whether some value is of no use under any recipe."""
        return any(requirement.ruined for requirement in self.requirements.values())

    @property
    def missed_asked_bound(self) -> bool:
        """Whether some value misses a floor or a tolerance that the user has set."""
        return any(requirement.missed_asked_bound for requirement in self.requirements.values())

    @property
    def too_few(self) -> bool:
        """Whether the samples are too few to tell if it passes. They are not, once one value clearly fails."""
        requirements = self.requirements.values()
        clearly_fails = any(item.failure() and not item.too_few for item in requirements)
        return not clearly_fails and any(item.too_few for item in requirements)

    @property
    def noise(self) -> float:
        """The mean share of noise in the judged values. Unlike `headroom`, it sees all of them, and needs no floor."""
        shares = [requirement.noise(self.unit) for requirement in self.judged_floats()]
        return sum(shares) / max(len(shares), 1)

    @property
    def uncertainty_db(self) -> float:
        """The standard error of `noise`: that of the value which is known best."""
        return min((requirement.uncertainty_db for requirement in self.judged_floats()), default=0.0)

    def judged_floats(self) -> list[Requirement]:
        return [item for item in self.requirements.values() if item.judged and item.sqnr.is_float]

    def rows(self) -> list[dict[str, Any]]:
        """The "outputs" of `--json`."""
        return [item.row() for item in self.requirements.values() if item.sqnr.count or item.metric.errors]

    def residuals(self, feed: Values, reference: Values, found: Values) -> list[Tensor]:
        """Of every value that is in `found`. The squares of one sample's sum to about 1 at the floor."""
        return [part for item in self._among(found) for part in item.residuals(feed, reference, found)]

    def loss(self, feed: Values, reference: Values, found: Values) -> Tensor:
        """The metrics' smooth loss of one batch, without padding. It is about 1 at the floor."""
        return sum((item.loss(feed, reference, found) for item in self._among(found)), torch.zeros(()))

    def _among(self, values: Values) -> list[Requirement]:
        return [requirement for name, requirement in self.requirements.items() if _is_float(values.get(name))]


def choose_requirements(
    example: Example, recipe: Recipe, registry: Registry, judged: Collection[str], *, lenient: bool
) -> dict[str, Requirement]:
    """For each value, the metric that is asked for or that suits it best. Only the `judged` ones can fail."""
    claims, requirements, wholes = _surest_claims(example, registry), {}, {}
    for name in example.values:
        claimant, claim = claims.get(name, ("", Claim(name, 0.0)))
        is_asked = name in example.asked
        metric_name, asked_settings = example.asked.get(name, (claimant, {}))
        if metric_name != claimant:
            claim = Claim(name, 0.0)
        settings = {**claim.options, **asked_settings}
        metric: Metric = registry.build(MetricEntry, metric_name, **settings) if metric_name else Sqnr()
        if lenient and "tolerance" not in asked_settings:
            metric.tolerance *= metric.leniency
        sqnr = metric if isinstance(metric, Sqnr) else Sqnr()
        sqnr.centred = name not in example.states  # the next step needs a state's offset as much as the rest
        sqnr.floors_varying = not claim.ignores_offset
        binding = metric is not sqnr and (recipe.by_task or is_asked)
        if claim.part_of and claim.part_of in example.values and not is_asked:
            wholes[name] = claim.part_of
        requirement = requirements[name] = Requirement(name, metric_name, metric, sqnr, example.batched)
        requirement.decode, requirement.certain = claim.decode, claim.certain or is_asked
        requirement.required = name in judged and (metric.judges or not binding or name in wholes)
        if requirement.required:
            requirement.floor = recipe.min_sqnr if sqnr.floor is None else sqnr.floor
            requirement.binding, requirement.replaces_floor = binding, recipe.by_task
            requirement.floor_asked = sqnr.floor is not None or not recipe.by_task
            requirement.tolerance_asked = "tolerance" in asked_settings
    for name, whole in wholes.items():
        requirements[name].part_of = requirements[whole]
    return requirements


def _surest_claims(example: Example, registry: Registry) -> dict[str, tuple[str, Claim]]:
    """By value, a metric's name and its claim. A package that is merely installed has no say."""
    entries = registry.own_entries(MetricEntry)
    claims = [(entry.name, claim) for entry in entries for claim in entry.load().claims(example)]
    claims.sort(key=lambda pair: pair[1].sureness)
    return {claim.name: (name, claim) for name, claim in claims}


def asked_metrics(recipe: Recipe, names: Collection[str], registry: Registry) -> dict[str, MetricChoice]:
    """The metrics that the recipe gives to some of these values. Each pattern must match, and each metric exist."""
    asked: dict[str, MetricChoice] = {}
    for pattern, text in recipe.judge.items():
        registry.build(MetricEntry, text)
        matching = [name for name in names if name == pattern or fnmatchcase(name, pattern)]
        if not matching:
            raise InputError(f'the pattern "{pattern}" matches no output{suggest(pattern.strip("*"), names)}')
        asked |= dict.fromkeys(matching, options.parse(text))
    return asked


def _on_host(values: Values, names: Iterable[str]) -> dict[str, Any]:
    tensors = {name: to_torch(values[name]) for name in names}
    return {name: value.detach().cpu() if isinstance(value, Tensor) else value for name, value in tensors.items()}


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.numel() > 0
