"""Giving some layers of a finished job other formats, and keeping all that passes chose for the rest."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from qcore.graph.discrete import downstream
from qcore.graph.operation import Operation
from qcore.pipeline.job import Job
from qcore.pipeline.migrations import is_retired
from qcore.pipeline.passes import Repeatable
from qcore.quant.config import Port, QuantConfig
from qcore.quant.inheriting import inherit_ranges
from qcore.quant.quantizer import Quantizer
from qcore.quant.rules import Rule


def _placed(config: QuantConfig) -> dict[Port, object]:
    """What placement decides of each port."""
    return {port: (quantizer.spec, quantizer.observer, quantizer.fixed_range) for port, quantizer in config.items()}


def differing(one: QuantConfig, other: QuantConfig) -> set[Port]:
    return {port for port, _ in _placed(one).items() ^ _placed(other).items()}


def reformat(job: Job, planned: QuantConfig, rules: Iterable[Rule], afresh: Collection[str] = ()) -> None:
    """Add rules to the recipe, whose placement was `planned`. Only the ports that they change get new quantizers.

    The inputs of the operations named in `afresh` get new ones too.
    """
    job.recipe = job.recipe.with_rules(*rules)
    plan, config = job.plan(), job.config.copy()
    renewed = {port for port, _ in plan.items() if port.operation in afresh and port.side == "input"}
    changed = differing(planned, plan) | renewed
    inherit_ranges(job.graph, job.config, plan)
    present = dict(config.items())
    unchanged = present.keys() - changed
    # A changed port that shares its quantizer with an unchanged one takes the one that is there.
    kept: dict[Quantizer, Quantizer] = {q: present[port] for port, q in plan.items() if port in unchanged}
    fresh = dict(plan.items())
    for port in changed:
        config.set(port, kept.get(fresh[port], fresh[port]) if port in fresh else None)
    operations = {job.graph[port.operation] for port in changed if port.operation in job.graph}
    for operation in operations:  # it made up for the errors of other formats
        config.corrections.pop(operation.name, None)
    config.reasons |= {name: reason for name, reason in plan.reasons.items() if planned.reasons.get(name) != reason}
    job.config = config
    repeat_passes(job, job.history, operations | drop_stale_corrections(job, operations))


def drop_stale_corrections(job: Job, changed: set[Operation]) -> set[Operation]:
    """Drop the corrections that made up for errors of the changed operations, and return their layers.

    Only a `Revocable` pass's are dropped, as it measures them afresh when it is repeated.
    """
    reached, stale = downstream(job.graph, changed.__contains__), set()
    for before, after in job.revocable.values():
        for name, shift in after.corrections.items():
            own = name not in before.corrections and job.config.corrections.get(name) is shift
            if own and job.graph[name].outputs[0] in reached:
                del job.config.corrections[name]
                stale.add(job.graph[name])
    return stale


def repeat_passes(job: Job, names: Iterable[str], operations: set[Operation]) -> None:
    """Let each `Repeatable` pass do its work for these operations."""
    for name in dict.fromkeys(names):
        if is_retired(name, job.registry):
            continue
        if operations and isinstance(step := job.build_pass(name), Repeatable):
            step.repeat(job, operations)
