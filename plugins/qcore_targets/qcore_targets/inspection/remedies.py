"""The options that bring more of a model onto the chip, and those that make up for what the chip's formats lose."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import qcore
from qcore import Operation
from qcore_targets.hard import HardActivations, harden
from qcore_targets.inspection.partitions import Partitioning

#: What holds at most this share of all multiplications is decoding, and may as well run outside the model.
_DECODING_SHARE = 0.02
_HARD = "--pass", "hard-activations"

#: Each flag with its value, as they are typed, and what it does.
Flags = dict[tuple[str, str], str]


@dataclass
class Remedies:
    flags: Flags = field(default_factory=dict)
    #: By the name of an operation that leaves the chip, the flag that fixes it.
    fixes: dict[str, str] = field(default_factory=dict)
    #: The number of partitions with all the flags.
    partitions: int = 1


def find_remedies(job: qcore.Job, now: Partitioning, nameable: set[str] | None = None) -> Remedies:
    """Try each on a copy of the job. `nameable` are the values that the model had before any pass, if that is known."""
    remedies = Remedies(partitions=now.count)
    if not (job.target.whole_graph and now.reasons):
        return remedies
    trial = replace(job, graph=job.graph.copy())
    swappable = HardActivations().chosen(trial) if "HardSigmoid" in job.target.requantizing else []
    leaving = {operation.name for operation in now.reasons}
    if steps := leaving & {step.name for smooth in swappable for step in smooth.steps}:
        harden(trial, swappable)
        remedies.flags[_HARD] = "swaps smooth activations for those that the chip has"
        remedies.fixes |= dict.fromkeys(steps, " ".join(_HARD))
    # What step-back has moved does not count here.
    trial.recipe = replace(job.recipe, rules=tuple(rule for rule in job.recipe.rules if not rule.automatic))
    plan = trial.plan()
    then = Partitioning.of_job(trial, plan)
    remedies.partitions = then.count
    kept = _network(trial, plan, then)
    ends = _ends(trial.graph, kept, then)
    outside = {operation.name for operation in then.reasons if operation not in kept}
    if kept and outside and (nameable is None or nameable.issuperset(ends)):
        remedies.flags["--outputs", ",".join(ends)] = "ends the model before its decoding, which you then run yourself"
        remedies.fixes |= dict.fromkeys(leaving & outside, "--outputs")
        remedies.partitions = len({turn for op, turn in then.turns.items() if turn % 2 and op in kept})
    return remedies


def _network(job: qcore.Job, plan: qcore.QuantConfig, partitioning: Partitioning) -> set[Operation]:
    """The layers up to the turn after which little work is left, with their activations and all that they need."""
    graph, work = job.graph, job.work()
    layers = [layer for layer in job.layers() if layer in partitioning.turns]
    spare = _DECODING_SHARE * sum(work[layer].products for layer in layers)
    for last in sorted({partitioning.turns[layer] for layer in layers}):
        if sum(work[layer].products for layer in layers if partitioning.turns[layer] > last) <= spare:
            layers = [layer for layer in layers if partitioning.turns[layer] <= last]
            break
    kept = {member for layer in layers for member in (layer, *plan.fused(graph, layer))}
    # An output that needs nothing more from the CPU stays as it is.
    ends = (graph.producer(name) for name in graph.outputs)
    last = max((partitioning.turns[layer] for layer in layers), default=0)
    kept.update(op for op in ends if op and partitioning.turns.get(op, 0) <= last and op not in partitioning.reasons)
    for operation in reversed(graph.operations):
        if operation in kept:
            kept.update(filter(None, map(graph.producer, operation.reads)))
    return kept


def _ends(graph: qcore.Graph, kept: set[Operation], partitioning: Partitioning) -> list[str]:
    """The values of the kept operations that are outputs, or that the others read."""
    read = {name for operation in graph.operations if operation not in kept for name in operation.reads}
    made = (name for op in graph.operations if op in kept and op in partitioning.turns for name in op.outputs)
    return [name for name in made if name in read or name in graph.outputs]


def for_chip(job: qcore.Job, remedies: Remedies) -> Flags:
    """What else a chip needs whose only step back leaves it: no step-back, and passes that make up for that."""
    if not job.target.whole_graph or not job.recipe.quantizes:
        return {}
    hardened = _HARD in remedies.flags or "hard-activations" in job.history
    coarse = job.target.weights.granularity == "tensor" and "16-bit" not in job.target.fallbacks
    flags = for_accuracy(job, hardened=hardened) if hardened or coarse else {}
    if flags and "step-back" in job.recipe.passes:
        flags["--skip", "step-back"] = "keeps every layer on the chip, whatever the accuracy"
    return flags


def for_accuracy(job: qcore.Job, *, hardened: bool = False) -> Flags:
    """The installed passes that the recipe lacks, and that win back accuracy at no cost at run time."""
    passes = {}
    if job.target.weights.granularity == "tensor":
        passes["equalize:strength=0.6,relu6=skip"] = "evens out the channels that must share one scale"
    if hardened or "step-back" not in job.recipe.passes:  # step-back does this by itself
        passes["ranges-by-effect"] = "spends the codes where the outputs need them"
    passes["gptq"] = "fits each layer to the errors of those before it"
    if hardened or "hard-activations" in job.history:
        passes["distil"] = "trains the biases against the original model"
    flags = {}
    for text, purpose in passes.items():
        name = text.partition(":")[0]
        if name not in job.recipe.passes and job.registry.find(qcore.PassEntry, name):
            flags["--pass", text] = purpose
    return flags
