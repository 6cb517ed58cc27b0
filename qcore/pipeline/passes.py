"""The interface of a pass, and what else one may offer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, runtime_checkable

from qcore.errors import InputError
from qcore.graph.operation import Operation
from qcore.plugin import options
from qcore.plugin.entries import PassEntry
from qcore.plugin.registry import Registry
from qcore.quant.config import QuantConfig
from qcore.quant.rules import Rule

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


@runtime_checkable
class Repeatable(Protocol):
    """A pass that can do its work again for the operations whose formats a later pass has changed."""

    def repeat(self, job: Job, operations: set[Operation]) -> None:
        """As `run`, for these operations alone."""


@runtime_checkable
class Revocable(Protocol):
    """A pass that does not measure its codes and corrections, and lets a later one take them back."""

    #: Set it to True.
    revocable: ClassVar[bool]


@runtime_checkable
class Placing(Protocol):
    """A pass of the stage "place" that can say what it would do. `job.plan` asks the first that the recipe has."""

    def plan(self, job: Job, rules: Sequence[Rule]) -> QuantConfig:
        """The formats that these rules give the job's graph, without scales. It leaves the job as it is."""


def build_pass(name: str, settings: Mapping[str, Any], registry: Registry) -> Pass:
    step = options.build(registry.get(PassEntry, name).load(), settings, f'the pass "{name}"')
    if not isinstance(step, Pass):
        raise InputError(f'the pass "{name}" has no method run(job)')
    return step
