"""For a model that misses a limit: the layers that make most of its noise, and the next thing to try."""

from __future__ import annotations

import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice

from qcore.accuracy.sensitivity import output_noise, rounds_anew
from qcore.builtin.accuracy.remedies import fails_in_float
from qcore.execute.samples import Samples
from qcore.pipeline.evaluation import Evaluation
from qcore.pipeline.job import Job
from qcore.pipeline.verdict import Advice, Verdict, has_few_bits
from qcore.plugin.entries import PassEntry
from qcore.quant.config import Port
from qcore.quant.quantizer import Quantizer

_SAMPLES = 8
#: A backward sweep through a model with more bytes of weights would take more memory than quantizing did.
_MOST_BYTES = 1 << 30
_MOST_BLAMED = 3
#: A layer is named from this share of the noise, and those that are named are worth keeping in float from the other.
_NOTABLE, _DECISIVE = 0.05, 0.6
#: With fewer samples than this, ranges miss much of what the model will see.
_ENOUGH_SAMPLES = 100


class ByNoise:
    """Blames the layers whose quantizers add most noise to the outputs, and names a flag or a plugin that helps."""

    def advise(self, job: Job, verdict: Verdict, evaluation: Evaluation, samples: Samples) -> Advice:
        if verdict.outcome == "lossy":
            return Advice()
        if fails_in_float(job):
            return Advice(remedies=["without the passes that change the float model, or train it with their changes"])
        if not job.config.quantizers():
            return Advice(remedies=["a looser bound, as this one is missed with every layer in float"])
        blamed = _noisiest_layers(job, evaluation, samples)
        remedies = [*islice(_remedies(job, blamed), 1), *_beyond_the_budget(job, evaluation)]
        return Advice(blamed, remedies or ["qcore analyze, which shows what each layer does to the outputs"])


def _noisiest_layers(job: Job, evaluation: Evaluation, samples: Samples) -> list[tuple[str, float]]:
    if sum(tensor.nbytes for tensor in job.graph.constants.values()) > _MOST_BYTES:
        return []
    feeds = samples.first(job.evaluator.enough_samples(_SAMPLES))
    (by_port,) = output_noise(job.executor(quantized=False), [job.config], feeds, evaluation)
    layers, noise = {layer.name for layer in job.layers()}, defaultdict[str, float](float)
    borders, quantizers = _border_grids(job), dict(job.config.items())
    for port, amount in by_port.items():
        if rounds_anew(job, port):
            noise[borders.get(quantizers[port]) or _layer_of(job, port, layers)] += amount
    total = sum(noise.values())
    worst = sorted(noise, key=noise.__getitem__, reverse=True)[:_MOST_BLAMED]
    return [(name, noise[name] / total) for name in worst if noise[name] > _NOTABLE * total]


def _border_grids(job: Job) -> dict[Quantizer, str]:
    """The grids of integer inputs and outputs, each with the name that the user knows it by."""
    graph, names = job.graph, {}
    for border in (graph[name] for name in graph.annotations.borders if name in graph):
        if quantizer := job.config.output(border):
            names[quantizer] = border.inputs[0] if border.inputs[0] in graph.inputs else border.outputs[0]
    return names


def _layer_of(job: Job, port: Port, layers: set[str]) -> str:
    """The operation of a port, or the layer just before it, if it is only that layer's activation."""
    operation = job.graph[port.operation]
    before = job.graph.producer(operation.input(0))
    is_fused = before and before.name in layers and operation in job.config.fused(job.graph, before)
    return before.name if before and is_fused else operation.name


def _remedies(job: Job, blamed: Sequence[tuple[str, float]]) -> Iterator[str]:
    """The most promising first."""
    is_static = any(job.config.mode(job.graph, layer) == "integer" for layer in job.layers())
    count = job.given.size
    has_float = not job.target.whole_graph
    if has_few_bits(job):
        yield from _unused(job, "gptq")
    borders = set(_border_grids(job).values())
    layers = {name: share for name, share in blamed if name not in borders}
    for name, share in blamed:
        if name in borders and share >= _DECISIVE:
            yield f'float inputs and outputs, or the parts of "{name}" apart, as one scale is too coarse for it'
    if has_float and sum(layers.values()) >= _DECISIVE:
        yield " ".join(f"--keep-float={shlex.quote(name)}" for name in layers)
    if has_few_bits(job):
        yield "a recipe or type with more bits"
    if is_static and count < _ENOUGH_SAMPLES:
        yield f"a few hundred samples in place of {count}"
    if has_float and job.recipe.name != "int8" and "step-back" not in job.recipe.passes:
        yield "--recipe int8, which steps noisy layers back"
    if is_static:
        by_channel = job.recipe.weights.spec(job.target.weights).granularity == "channel"
        yield from _unused(job, "equalize-activations" if by_channel else "equalize")
    yield from _unused(job, "gptq")


def _beyond_the_budget(job: Job, evaluation: Evaluation) -> Iterator[str]:
    """The two ways on, where `step-back` has let a floor go to keep the model fast."""
    has_budget = job.recipe.passes.get("step-back", {}).get("extra_time") is not None
    if has_budget and evaluation.task_headroom() > evaluation.headroom():
        hint = "" if job.scorer else "; --labels tells its accuracy"
        yield f"--skip step-back, which accepts this model as lossy{hint}"
        yield f"--min-sqnr {job.recipe.min_sqnr:g}, which steps layers back however slow that makes them"


def _unused(job: Job, name: str) -> Iterator[str]:
    """The flag for a pass that has not run, and its package if that is not installed."""
    if name not in job.history:
        package = job.registry.not_installed(PassEntry).get(name)
        yield f"--pass {name}" + (f", after installing {package}" if package else "")
