"""Trying a change to a job: measure it, and keep or undo it."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Self

from qcore.execute.executor import Executor
from qcore.execute.samples import Samples
from qcore.pipeline.evaluation import Evaluation
from qcore.pipeline.evaluator import compare
from qcore.pipeline.sqnr import Sqnr
from qcore.pipeline.states import same_objects, wiring

if TYPE_CHECKING:
    from qcore.pipeline.job import Job


class _Snapshot:
    """A job at one moment. It shares every tensor with the job."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._graph, self._wiring, self.graph = job.graph, wiring(job.graph), job.graph.copy()
        self._config, self._ports = job.config, dict(job.config.items())
        self._fields = {quantizer: dict(vars(quantizer)) for quantizer in self._ports.values()}
        self._corrections, self._reasons = dict(job.config.corrections), dict(job.config.reasons)
        self._recipe, self._history, self._revocable = job.recipe, list(job.history), dict(job.revocable)
        self._evaluations = dict(job.evaluator.known)

    def restore(self) -> None:
        """In place, so that executors and operations stay valid. Only a graph that was rewired is replaced."""
        job, config = self._job, self._config
        job.graph = self._graph if same_objects(wiring(self._graph), self._wiring) else self.graph.copy()
        job.graph.constants.clear()
        job.graph.constants.update(self.graph.constants)
        job.graph.inputs, job.graph.outputs = dict(self.graph.inputs), dict(self.graph.outputs)
        job.graph.metadata, job.graph.annotations = dict(self.graph.metadata), replace(self.graph.annotations)
        for port, _ in config.items():
            config.set(port, None)
        for port, quantizer in self._ports.items():
            vars(quantizer).update(self._fields[quantizer])
            config.set(port, quantizer)
        config.corrections, config.reasons = dict(self._corrections), dict(self._reasons)
        job.config, job.recipe = config, self._recipe
        job.history, job.revocable = list(self._history), dict(self._revocable)
        job.evaluator.known = dict(self._evaluations)


class Trial:
    """What a `with` block does to a job's graph, config, recipe and history is undone, unless it calls `keep`.

    Notes, warnings and details stay. Earlier executors and operations stay valid, unless the block rewired the graph.
    """

    def __init__(self, job: Job, samples: Samples | None, *, measure_first: bool) -> None:
        self._job, self._samples = job, samples
        self._before = job.evaluator.evaluate(samples) if measure_first else None
        self._after: Evaluation | None = None
        self._start = _Snapshot(job)
        self._undone: _Snapshot | None = None
        self._is_open = True
        self.kept = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._is_open = False
        if error_type:
            self.kept = False
        elif not self.kept:
            self._undone = _Snapshot(self._job)
        if not self.kept:
            self._start.restore()

    def keep(self) -> None:
        """Let the change stay. After the block this brings it back, as for the best of several trials."""
        if self._undone:
            self._undone.restore()
        self._undone, self.kept = None, True

    @property
    def before(self) -> Evaluation:
        """The figures at the start."""
        if self._before is None:
            raise RuntimeError("a trial with measure_first=False has no figures from before")
        return self._before

    @property
    def after(self) -> Evaluation:
        """The figures with the change so far. After the block, those that were read last inside it."""
        if self._is_open:
            self._after = self._job.evaluator.evaluate(self._samples)
        if self._after is None:
            raise RuntimeError("a trial can be measured only inside its block")
        return self._after

    @property
    def gain(self) -> float:
        """The headroom that the change has won, in dB."""
        return self.after.headroom(0) - self.before.headroom(0)

    def float_error(self, names: list[str] | None = None) -> dict[str, Sqnr]:
        """How far a rewrite has moved the float model's own values, by default the judged ones.

        `after` cannot see that, as it compares with the float model as it now is.
        """
        job = self._job
        original = Executor(self._start.graph, registry=job.registry, device=job.device)
        samples = job.held_out() if self._samples is None else self._samples
        return compare(original, job.executor(quantized=False), samples, job.judged() if names is None else names)
