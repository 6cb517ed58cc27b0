"""Running a recipe again with other rules: from the start, or quickly from the scales of an earlier run."""

from __future__ import annotations

from dataclasses import replace

import qcore
from qcore.accuracy import FormatSearch
from qcore.pipeline import restart
from qcore.quant import Format, Rule

#: The passes that take the mean error out of a layer.
_CORRECTING = ("bias-correction", "gptq")


class Variants:
    """A job that is calibrated but not tuned, and the means to vary it. `loaded` is a job on which no pass has run.

    Each variant is a job of its own, which is finished, so its result stays valid while others are tried.
    """

    def __init__(self, loaded: qcore.Job, recipe: qcore.Recipe) -> None:
        self._loaded = loaded
        self.job = job = restart(loaded, recipe)
        job.run_through("prepare")
        #: The model before any pass that may change its function.
        self.reference = qcore.Result(
            job.graph.copy(), qcore.QuantConfig(), backend="onnxruntime", registry=job.registry
        )
        job.run_through("calibrate")

    def search(self, steps: dict[str, Rule], samples: qcore.Samples, objective: str) -> FormatSearch:
        """The layers that the user's own rules give a format are left alone."""
        job = self.job
        asked, plain = _formats(job), _formats(replace(job, recipe=replace(job.recipe, rules=())))
        fixed = [operation for operation in asked if asked[operation] != plain[operation]]
        corrected = [layer.name for layer in job.layers()] if set(_CORRECTING) & set(job.pending) else []
        evaluation = replace(job, data=samples[:1]).evaluator.evaluate()
        return FormatSearch(job, steps, samples, evaluation, objective=objective, fixed=fixed, corrected=corrected)

    def quick(self, search: FormatSearch, rules: list[Rule], stage: str = "finalize") -> qcore.Result:
        """The job with more rules, run through a stage. Ranges that are known are not measured again."""
        job = self._copy()
        search.apply(job, rules)
        job.run_through(stage)
        return qcore.Result(job.graph, job.config, job.recipe, job.backend, registry=job.registry)

    def exact(self, rules: list[Rule]) -> qcore.Result:
        """What `qcore.quantize` makes of the recipe with more rules."""
        return qcore.finish(restart(self._loaded, self.job.recipe.with_rules(*rules)) if rules else self._copy())

    def _copy(self) -> qcore.Job:
        """With its own copy of all that finishing it changes."""
        job = replace(self.job, graph=self.job.graph.copy(), config=self.job.config.copy())
        job.pending, job.history = list(job.pending), list(job.history)
        job.notes, job.warnings, job.details = list(job.notes), list(job.warnings), dict(job.details)
        return job


def _formats(job: qcore.Job) -> dict[qcore.Operation, tuple[Format, Format]]:
    """What the rules ask, apart from how the ranges of activations are chosen."""
    requests = job.requested_formats().items()
    return {op: (requested.weights, replace(requested.activations, observer=None)) for op, requested in requests}
