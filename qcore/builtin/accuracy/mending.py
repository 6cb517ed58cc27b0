"""Remedies that cost little or nothing at run time, which the guard tries before any slower format."""

from __future__ import annotations

from qcore.accuracy.budget import enough_samples
from qcore.accuracy.judge import OutputJudge
from qcore.accuracy.search.reformat import drop_stale_corrections, reformat, repeat_passes
from qcore.pipeline.job import Job
from qcore.quant.config import QuantConfig

#: How many samples a pass is tried on, with and without its work, and by how many dB it must have done harm.
_TRIAL_SAMPLES, _HARM = 8, 1.0
#: The share of a noisy layer's noise that scaling its channels must remove.
_LEAST_GAIN = 0.3


def undo_harmful_passes(job: Job, judge: OutputJudge) -> None:
    """Take back the work of any `revocable` pass without which the model is clearly better."""
    samples, room = job.held_out().subset(enough_samples(job, _TRIAL_SAMPLES)), None
    for name, (before, after) in reversed(judge.revocable.items()):
        config = _without(job.config, before, after)
        if config is None:
            continue
        room = judge.measure(job.config, samples).headroom(0) if room is None else room
        if (gain := judge.measure(config, samples).headroom(0) - room) > _HARM:
            job.config, job.recipe, room = config, job.recipe.with_pass(name, None), room + gain
            job.history.remove(name)
            job.notes.append(f"{name} was undone, as it cost {gain:.1f} dB.")


def _without(config: QuantConfig, before: QuantConfig, after: QuantConfig) -> QuantConfig | None:
    """A config without the codes and corrections that a pass chose, unless later ones replaced them. None if none."""
    undone, earlier, chosen, found = config.copy(), dict(before.items()), dict(after.items()), False
    for port, quantizer in undone.items():
        if port in earlier and port in chosen and quantizer.codes is chosen[port].codes is not earlier[port].codes:
            quantizer.codes, found = earlier[port].codes, True
    for name, shift in after.corrections.items():
        if name not in before.corrections and undone.corrections.get(name) is shift:
            del undone.corrections[name]
            found = True
    return undone if found else None


def refit_ranges(job: Job, judge: OutputJudge) -> None:
    """Choose the static ranges by their effect on the outputs, and keep them if the outputs gain."""
    config, card, revocable = job.config, judge.scores(), dict(judge.revocable)
    job.config = config.copy()
    judge.remember(card)
    if job.build_pass("ranges-by-effect").refit(job):
        stale = drop_stale_corrections(job, set(job.graph.operations))
        for name in filter(job.history.__contains__, revocable):
            with judge.running(name, job.build_pass(name)):
                repeat_passes(job, [name], stale)
        if (gain := judge.scores().headroom(0) - card.headroom(0)) > 0:
            job.notes.append(f"Ranges were chosen by their effect on the outputs, which gained {gain:.1f} dB.")
            return
    job.config, judge.revocable = config, revocable
    judge.remember(card)


def scale_channels(job: Job, layers: list[str]) -> bool:
    """Try the remedy that keeps a layer's kernel, on gains too small for the recipe's own run of it."""
    if not layers:
        return False
    planned, inputs, history = job.plan(), {layer.name: layer.inputs[0] for layer in job.layers()}, list(job.history)
    job.run_pass("scale-channels", layers=layers, min_gain=_LEAST_GAIN)
    job.history = history
    scaled = {name for name, value in inputs.items() if job.graph[name].inputs[0] != value}
    if scaled:
        reformat(job, planned, [], afresh=scaled)
    return bool(scaled)
