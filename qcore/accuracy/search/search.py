"""Rank with estimates, and let measurements say how far to go."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace

from qcore.accuracy.search.estimates import Estimates
from qcore.accuracy.search.noise import Noise
from qcore.accuracy.search.reformat import differing, reformat
from qcore.accuracy.search.steps import KEEP
from qcore.accuracy.search.tradeoff import Choice
from qcore.execute.samples import Samples
from qcore.graph.operation import Operation
from qcore.pipeline.evaluation import Evaluation
from qcore.pipeline.job import Job
from qcore.quant.config import Port, QuantConfig
from qcore.quant.rules import FLOAT, Format, Rule

#: A layer's input counts as noisy from this share of all the noise.
_NOTABLE = 0.005
#: How many dB past the floor a guess aims. It doubles with each guess that fails.
_AIM = 0.3
#: Where only a pass or a failure is known, the most accurate choice counts as having this share of the noise.
_LEAST_NOISE = 1e-6


class FormatSearch:
    """The best mixes of formats for a calibrated job, from the cheapest to the most accurate.

    One sweep over `samples` estimates each format's noise, as `evaluation` weighs it. The target's costs give time.
    The `fixed` operations stay as they are, as do those whose formats a pass has set by itself. `corrected` names the
    layers whose mean error a bias will take. The job must stay as it is, so `apply` a choice in a trial or to a copy.
    """

    def __init__(
        self,
        job: Job,
        steps: Mapping[str, Rule],
        samples: Samples,
        evaluation: Evaluation,
        *,
        objective: str = "time",
        fixed: Collection[Operation] = (),
        corrected: Collection[str] = (),
    ) -> None:
        self._job, self._steps, self._unit = job, steps, evaluation.unit
        self._planned = job.plan()
        edited = {job.graph[port.operation] for port in differing(self._planned, job.config)}
        self._noise = Noise(job, steps, samples, evaluation, {*corrected, *job.config.corrections})
        self._estimates = Estimates(job, steps, self._noise, objective, {*fixed, *edited})
        self._tradeoff = self._estimates.tradeoff()
        self._widest = self._tradeoff.total({name: options[-1] for name, options in self._tradeoff.options.items()})
        #: The job as it is.
        self.present = self._tradeoff.total({name: options[0] for name, options in self._tradeoff.options.items()})

    def noisy_inputs(self) -> list[str]:
        """The layers with dynamic ranges whose input adds a notable share of the noise."""
        job, noise = self._job, self._noise.present
        least = _NOTABLE * sum(noise.values())
        dynamic = (layer.name for layer in job.layers() if job.config.mode(job.graph, layer) == "dynamic")
        return [name for name in dynamic if noise.get(Port(name, "input", 0), 0) > least]

    def cheapest(self) -> Choice:
        return self._tradeoff.around(lambda choice: True)[0]

    def for_extra_cost(self, share: float) -> Choice:
        """The most accurate choice that costs at most this share of the job's own time more."""
        return self._tradeoff.affordable(self.present.cost + share)

    def within(self, extra_bytes: float) -> Choice:
        """Under the objective "bytes": the most accurate choice whose weights grow by at most this, or shrink by it."""
        return self._tradeoff.affordable(self.present.cost + extra_bytes / self._estimates.size)

    def extra_bytes(self, choice: Choice) -> float:
        """The reverse of `within`."""
        return (choice.cost - self.present.cost) * self._estimates.size

    def speed(self, config: QuantConfig) -> float:
        """How many times as fast as the job's own formats these are, where speed follows the weights' formats."""
        time = self._estimates.weights_time(config)
        return self._estimates.weights_time(self._job.config) / time if time else 1.0

    def climb(
        self,
        start: Choice,
        room: float,
        measure: Callable[[Choice], float],
        *,
        trials: int,
        slack: float = 0.0,
        negligible: float = 0.0,
    ) -> Choice | None:
        """The cheapest choice that was measured to pass, from a `start` with this much `room`; None if none does.

        `measure` gives a choice's headroom in dB, or ±infinity if only a pass or a failure can be told. Once one has
        passed, the climb ends after `trials` measurements, or with a headroom below `slack`. Steps that together add
        a `negligible` share to the start's cost are taken even where fewer would pass.
        """
        least = self._tradeoff.around(lambda choice: choice.cost > start.cost * (1 + negligible))[0]
        least = least if negligible and least.noise < start.noise else start
        choice, failed, passed, aim = start, start, None, _AIM / 2
        for count in itertools.count():
            if room >= 0:
                passed = choice
            else:
                failed, aim = choice, 2 * aim
            if passed and (passed.noise >= least.noise or count >= trials or 0 <= room < slack):
                break
            wanted = min(self._noise_to_try(choice, room - aim, failed, passed), least.noise)
            above, within = self._around(wanted)
            choice = self._unless_float_is_faster(above if within is passed else within)
            if not (passed.noise if passed else -1) < choice.noise < failed.noise:
                if passed or failed is self._widest:
                    break
                choice = self._widest  # the estimates have missed something
            room = measure(choice)
        return passed

    def _unless_float_is_faster(self, mix: Choice) -> Choice:
        """What is left of the integer regions may no longer pay for its conversions. Float is then better in all."""
        estimates = self._estimates
        plain = None if self._job.target.whole_graph else estimates.in_float(self._tradeoff, mix)
        return plain if plain and estimates.net_cost(plain) < estimates.net_cost(mix) else mix

    def _around(self, noise: float) -> tuple[Choice, Choice]:
        return self._tradeoff.around(lambda choice: choice.noise <= noise)

    def _noise_to_try(self, last: Choice, room: float, failed: Choice, passed: Choice | None) -> float:
        least = max(passed.noise if passed else 0, failed.noise * _LEAST_NOISE)
        if math.isfinite(room):
            # Far below 0 dB the measured noise levels off, and only the estimate still tells how much must go.
            noise = min(last.noise, 2 * self._unit * 10 ** (-room / 10)) if room < 0 else last.noise
            if (wanted := noise * 10 ** (room / 10)) > least or not passed:
                return float(min(wanted, failed.noise * (1 - 1e-9)))
        return math.sqrt(least * failed.noise)

    def changes(self, choice: Choice) -> dict[str, str]:
        """The step of each operation that is no longer as in the recipe."""
        chosen = ((name, option.name) for name, option in choice.options.items() if option.name != KEEP)
        return {operation.name: step for name, step in chosen for operation in self._estimates.units[name]}

    def rules(self, choice: Choice, reason: Callable[[str], str]) -> list[Rule]:
        """What to add to the recipe for a choice. `reason` is given the name of a step."""
        job, changes, rules = self._job, self.changes(choice), []
        for step, rule in self._steps.items():
            heads = [job.graph[name] for name, taken in changes.items() if taken == step]
            # A fused activation goes with its layer, or it would become an integer kernel of its own.
            if names := tuple(op.name for head in heads for op in (head, *job.config.fused(job.graph, head))):
                # Optional, since a rewrite may have made an operation that the model as loaded does not have.
                rules.append(replace(rule, name=names, type=(), reason=reason(step), optional=True))
        # Left to itself, placement would give up the layers behind a float one, or a region that has become short.
        layers = {layer.name for layer in job.layers()}
        inside = [name for name, option in choice.options.items() if option.inside and name in layers]
        plan = job.plan(*rules)
        if lost := tuple(name for name in inside if plan.mode(job.graph, job.graph[name]) != "integer"):
            rules.append(Rule(lost, activations=Format(dynamic=False), optional=True))
            plan = job.plan(*rules)
        # It may also find a new region, where a part that made it too slow has gone. No estimate counted that noise.
        unchanged = (layer for layer in job.layers() if layer.name not in changes)
        outside = [layer for layer in unchanged if self._planned.mode(job.graph, layer) != "integer"]
        while gained := [layer for layer in outside if plan.mode(job.graph, layer) == "integer"]:
            for layer in gained:
                outside.remove(layer)
                was_dynamic = self._planned.mode(job.graph, layer) == "dynamic"
                kept = Format(dynamic=True) if was_dynamic else FLOAT
                why = self._planned.reasons.get(layer.name, "")
                rules.append(Rule((layer.name,), activations=kept, reason=why, optional=True))
            plan = job.plan(*rules)
        return rules

    def apply(self, job: Job, rules: Iterable[Rule]) -> None:
        """Add the `rules` of a choice to the job, or to a copy of it."""
        reformat(job, self._planned, rules)
