"""The interface of a pass."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from qcore.errors import InputError
from qcore.plugin import options
from qcore.plugin.entries import PassEntry
from qcore.plugin.registry import Registry

if TYPE_CHECKING:
    from qcore.pipeline.job import Job


@runtime_checkable
class Pass(Protocol):
    """One step of a run: a dataclass whose fields are its options."""

    def run(self, job: Job) -> None:
        """Edit `job.graph` or `job.config`, or assign new ones."""


@runtime_checkable
class Validating(Protocol):
    """A pass that can tell at the start that it will fail."""

    def validate(self, job: Job) -> None:
        """Raise an `InputError` for a job that `run` cannot take. It is called before any pass of a later stage."""


def build_pass(name: str, settings: Mapping[str, Any], registry: Registry) -> Pass:
    step = options.build(registry.get(PassEntry, name).load(), settings, f'the pass "{name}"')
    if not isinstance(step, Pass):
        raise InputError(f'the pass "{name}" has no method run(job)')
    return step
