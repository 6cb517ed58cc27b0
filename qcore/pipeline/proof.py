"""Measuring a finished job on samples that nothing saw: its file in the runtime, or else its simulation."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from qcore.errors import InputError
from qcore.execute.reading import read_samples
from qcore.execute.samples import Samples
from qcore.graph.discrete import unrepeatable_values
from qcore.pipeline.backend import Backend
from qcore.pipeline.departure import first_wrong_layer
from qcore.pipeline.evaluation import Evaluation
from qcore.pipeline.job import Job
from qcore.pipeline.opening import open_showing
from qcore.pipeline.runner import MissingRuntime, Runner
from qcore.pipeline.sqnr import decibels
from qcore.pipeline.timing import time_export
from qcore.pipeline.verdict import Advice, Verdict, judge
from qcore.plugin.entries import AdviserEntry

#: A file departs from its simulation if it has this many dB more noise. A runtime may round what the simulation does
#: not, such as the activations of a weight-only layer, so a file that meets its limits is allowed more.
_DEPARTURE_DB, _DEPARTURE_WITHIN_LIMITS_DB = 6.0, 10.0
#: Above this SQNR in dB, a runtime's own rounding explains any difference.
_HARMLESS_DB = 30.0


@dataclass(frozen=True)
class Proof:
    """A verdict, with the figures that it rests on."""

    verdict: Verdict
    #: None if the file does not run.
    evaluation: Evaluation | None
    samples: Samples
    #: What ran the file. None where the figures are of the simulation.
    runtime: str | None = None
    #: Whether that only stands in for the runtime or the chip that the file is for.
    is_stand_in: bool = False
    #: Why a file's figures are of the simulation.
    not_run: str = ""
    advice: Advice = field(default_factory=Advice)
    speed: Mapping[str, Any] = field(default_factory=dict)
    #: The figures of the job's scorer, if it has one.
    labels: Mapping[str, Any] | None = None


def proof_samples(job: Job) -> Samples:
    """Where none could be spared, those that passes chose on have to serve."""
    return job.untouched or job.held_out()


def prove_simulation(job: Job, not_run: str = "") -> Proof:
    samples = proof_samples(job)
    evaluation = job.evaluator.evaluate(samples)
    with job.executor().frozen() as quantized:
        labels = job.scorer.score(job, quantized.run) if job.scorer else None
    return _with_advice(job, Proof(judge(job, evaluation), evaluation, samples, not_run=not_run, labels=labels))


def prove_file(job: Job, backend: Backend, path: Path) -> Proof:
    """`path` is what `backend` wrote for the job as it now is."""
    required = job.evaluator.requirements()
    judged = [name for name, requirement in required.requirements.items() if requirement.judged]
    try:
        with open_showing(job, backend, path, judged) as runner:
            proof, should_agree = _measure(job, runner), not runner.is_known_to_differ
    except MissingRuntime as error:
        return prove_simulation(job, str(error))
    except InputError as error:
        verdict = Verdict("failed", [f"the file does not run: {error}"])
        return Proof(verdict, None, Samples(), runtime=job.target.name)
    if proof.runtime and should_agree and (departure := _departure(job, proof)):
        layer = first_wrong_layer(job, backend, path, _worst_feed(proof))
        reasons = [departure + (f'; the first wrong layer is "{layer}"' if layer else ""), *proof.verdict.reasons]
        remedy = "another recipe or backend, and report this: the fault is in the file or the runtime"
        proof = replace(proof, verdict=Verdict("failed", reasons), advice=Advice(remedies=[remedy]))
    elif proof.runtime:
        proof = _with_advice(job, proof)
    single = read_samples(proof.samples[:1], job.graph, batch_size=1, registry=job.registry).batches[0]
    return replace(proof, speed=time_export(job, backend, path, single) if job.recipe.quantizes else {})


def _measure(job: Job, runner: Runner) -> Proof:
    samples = runner.accepted(proof_samples(job))
    if unrepeatable_values(job.graph):
        runner.run(samples[0])
        return prove_simulation(job, "the file runs, but what it draws or chooses on the way differs from float's")
    evaluation = job.evaluator.evaluate_run(runner.run, samples)
    labels = job.scorer.score(job, runner.run) if job.scorer else None
    return Proof(judge(job, evaluation), evaluation, samples, runner.runtime, runner.is_stand_in, labels=labels)


def _departure(job: Job, proof: Proof) -> str | None:
    """In words, if the file is much noisier than its simulation. One feed is enough for a file that passes."""
    assert proof.evaluation is not None
    is_passed = proof.verdict.outcome == "passed"
    allowed = _DEPARTURE_WITHIN_LIMITS_DB if is_passed else _DEPARTURE_DB
    suspects = [item for item in proof.evaluation.judged_floats() if item.sqnr.overall < _HARMLESS_DB]
    if not suspects:
        return None
    needs_all = proof.verdict.outcome == "failed" or proof.evaluation.states  # a stream is made of all the samples
    simulation = job.evaluator.evaluate(proof.samples if needs_all else proof.samples[:1])
    for item in suspects:
        simulated = simulation.requirements[item.name].sqnr.errors
        numbers = [number for number in simulated if number in item.sqnr.errors]
        in_file, in_simulation = _ratio(item.sqnr.errors, numbers), _ratio(simulated, numbers)
        if in_file < min(in_simulation - allowed, _HARMLESS_DB):
            return (
                f'the file departs from its simulation: "{item.name}" has {in_file:.1f} dB in {proof.runtime}, '
                f"and should have {in_simulation:.1f} dB"
            )
    return None


def _ratio(shares: Mapping[int, float], numbers: Sequence[int]) -> float:
    """In dB, from each sample's share of noise."""
    return decibels(len(numbers), math.fsum(shares[number] for number in numbers))


def _worst_feed(proof: Proof) -> dict[str, Any]:
    weakest = proof.evaluation.weakest() if proof.evaluation else None
    errors = weakest.sqnr.errors if weakest else {}
    by_feed = [max(errors.get(number, 0.0) for number in numbers) for numbers in proof.samples.numbers]
    return proof.samples[by_feed.index(max(by_feed))]


def _with_advice(job: Job, proof: Proof) -> Proof:
    if proof.verdict.outcome == "passed":
        return proof
    blamed: Sequence[tuple[str, float]] = ()
    remedies: list[str] = []
    for entry in job.registry.entries(AdviserEntry):
        advice = entry.load()().advise(job, proof.verdict, proof.evaluation, proof.samples)
        blamed = blamed or advice.blamed
        remedies += advice.remedies
    return replace(proof, advice=Advice(blamed, remedies))
