"""Remedies that cost little or nothing at run time, which `step-back` tries before any slower format."""

from __future__ import annotations

from itertools import chain

from qcore.accuracy.search.reformat import drop_stale_corrections, reformat, repeat_passes
from qcore.builtin.accuracy.ranges import RangesByEffect
from qcore.execute.samples import Samples
from qcore.pipeline.job import Job
from qcore.quant.config import QuantConfig

#: How many samples a pass is tried on, with and without its work, and by how many dB it must have done harm.
_TRIAL_SAMPLES, _HARM = 8, 1.0
#: The share of a noisy layer's noise that scaling its channels must remove.
_LEAST_GAIN = 0.3


def few_held_out(job: Job, count: int) -> Samples:
    """About `count` of the held-out samples, or fewer long texts, and the odd ones among them."""
    held = job.held_out()
    odd = job.odd.intersection(chain.from_iterable(held.numbers))
    return held.first(job.evaluator.enough_samples(count) + len(odd))


def undo_harmful_passes(job: Job) -> None:
    """Take back the work of any `Revocable` pass without which the model is clearly better."""
    samples = few_held_out(job, _TRIAL_SAMPLES)
    for name, (before, after) in reversed(list(job.revocable.items())):
        config = _without(job.config, before, after)
        if config is None:
            continue
        with job.trial(samples) as trial:
            job.config, job.recipe = config, job.recipe.with_pass(name, None)
            job.history.remove(name)
            if trial.gain > _HARM:
                trial.keep()
                job.notes.append(f"{name} was undone, as it cost {trial.gain:.1f} dB.")


def _without(config: QuantConfig, before: QuantConfig, after: QuantConfig) -> QuantConfig | None:
    """A config without the codes and corrections that a pass chose, unless later ones replaced them. None if none."""
    undone, earlier, chosen, found = config.copy(), dict(before.items()), dict(after.items()), False
    for port, quantizer in undone.items():
        if port not in earlier or port not in chosen:
            continue
        pass_changed_codes = chosen[port].codes is not earlier[port].codes
        replaced_since = quantizer.codes is not chosen[port].codes
        if pass_changed_codes and not replaced_since:
            quantizer.codes, found = earlier[port].codes, True
    for name, shift in after.corrections.items():
        if name not in before.corrections and undone.corrections.get(name) is shift:
            del undone.corrections[name]
            found = True
    return undone if found else None


def refit_ranges(job: Job) -> None:
    """Choose the static ranges by their effect on the outputs, and keep them if the outputs gain."""
    ranges = job.build_pass("ranges-by-effect")
    assert isinstance(ranges, RangesByEffect)
    with job.trial() as trial:
        if not ranges.refit(job):
            return
        stale = drop_stale_corrections(job, set(job.graph.operations))
        for name in [name for name in job.revocable if name in job.history]:
            before = job.config.copy()
            repeat_passes(job, [name], stale)
            job.revocable[name] = before, job.config.copy()
        if trial.gain > 0:
            trial.keep()
            job.notes.append(f"Ranges were chosen by their effect on the outputs, which gained {trial.gain:.1f} dB.")


def scale_channels(job: Job, layers: list[str]) -> bool:
    """Try the remedy that keeps a layer's kernel, on gains too small for the recipe's own run of it."""
    if not layers:
        return False
    planned, inputs = job.plan(), {layer.name: layer.inputs[0] for layer in job.layers()}
    job.run_pass("scale-channels", layers=layers, min_gain=_LEAST_GAIN)
    scaled = {name for name, value in inputs.items() if job.graph[name].inputs[0] != value}
    if scaled:
        reformat(job, planned, [], afresh=scaled)
    return bool(scaled)


def fails_in_float(job: Job) -> bool:
    """Whether the passes that rewrote the model have alone made it miss a limit. No format can mend that."""
    if job.original is None:
        return False
    with job.trial(measure_first=False) as trial:
        job.config = QuantConfig()
        failures = trial.after.failures()
    return bool(failures)
