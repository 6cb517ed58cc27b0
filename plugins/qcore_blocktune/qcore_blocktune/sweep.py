"""The walk that both passes share: block after block, each judged on held-back samples and undone if it got worse."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import torch

import qcore
from qcore import InputError
from qcore_blocktune import state
from qcore_blocktune.blocks import Block
from qcore_blocktune.checkpoint import Checkpoint, check_folder
from qcore_blocktune.loss import Error

log = logging.getLogger(__name__)

#: In dB: however much the samples differ, a model that loses more than this is rolled back.
_MOST_DOUBT = 1.0


@dataclass(frozen=True, kw_only=True)
class SweepOptions:
    #: Glob patterns: only the blocks that hold an operation or a weight of such a name are tuned.
    layers: tuple[str, ...] = ()
    #: The most batches that are read.
    steps: int | None = None
    #: Where the values between blocks wait: auto, device, cpu or disk.
    cache: Literal["auto", "device", "cpu", "disk"] = "auto"
    #: The bytes past which "auto" moves those values to disk.
    cache_limit: int = 256 << 20
    #: Seconds after which no more is tuned.
    time_limit: float | None = None
    #: A folder in which finished blocks are kept, and from which a killed run goes on.
    checkpoint: Path | None = None
    #: The same seed gives the same result on one machine.
    seed: int = 0

    def __post_init__(self) -> None:
        self.require("steps", "time_limit", above=0)
        self.require("cache_limit", "seed", least=0)

    def validate(self, job: qcore.Job) -> None:
        """Refuse a mistyped pattern or folder before the passes ahead of this one have taken their time."""
        job.layers(self.layers)
        if self.checkpoint:
            check_folder(self.checkpoint)

    def require(self, *names: str, above: float = -math.inf, least: float = -math.inf) -> None:
        for name in names:
            if (value := getattr(self, name)) is not None and not (above < value < math.inf and value >= least):
                bound = f"above {above:g}" if above > least else f"at least {least:g}"
                raise InputError(f'"{name}" must be finite and {bound}, not {value}')


@dataclass(frozen=True)
class Turn:
    """One block's turn to be tuned."""

    block: Block
    #: The "float" and "quantized" streams of the training samples, cut just before the block.
    frontier: qcore.Frontier
    #: The training feeds of all processes together.
    feeds: int
    generator: torch.Generator
    #: The block's share of the work, and of the time that is left.
    effort: int
    seconds: float
    #: Call it after each unit of effort, with the loss.
    tick: Callable[[float], None]


def hold_back(job: qcore.Job, steps: int | None) -> tuple[qcore.Samples, qcore.Samples]:
    """Samples to fit on, and others to judge on: about an eighth, of those the report checks. One feed is both."""
    samples = job.samples[:steps]
    pool = job.held_out() if len(samples) == len(job.samples) else samples
    held = pool.subset(min(32, max(samples.size // 8, min(samples.size // 4, 4))))
    taken = set(map(id, held.batches))
    return qcore.Samples(batch for batch in samples.batches if id(batch) not in taken) or held, held


class Sweep:
    def __init__(self, job: qcore.Job, name: str, options: SweepOptions) -> None:
        self.job, self.name, self.options = job, name, options
        self.deadline = time.monotonic() + (options.time_limit or math.inf)
        self.training, self.held = hold_back(job, options.steps)
        if len(self.training) < job.team.size:
            raise InputError(
                f"{name} has {len(self.training)} batches to fit on, fewer than the {job.team.size} processes; "
                "give more samples or a smaller --batch-size"
            )
        self.streams = {"float": job.executor(quantized=False), "quantized": job.executor()}
        self.records: list[dict[str, Any]] = []
        folder = options.checkpoint if job.team.leads else None
        self._checkpoint = folder and Checkpoint(folder, name, job, asdict(options))
        self._finished = job.team.agree(list(self._checkpoint.finished()) if self._checkpoint else [])

    @contextmanager
    def frontier(self, samples: qcore.Samples, share: float, *streams: str) -> Iterator[qcore.Frontier]:
        """A frontier of this process's part of the samples, with a share of the cache."""
        chosen = {name: self.streams[name] for name in streams or self.streams}
        limit = int(self.options.cache_limit * share)
        own = self.job.team.share(samples)
        with qcore.Frontier(chosen, own, cache=self.options.cache, cache_limit=limit) as frontier:
            yield frontier

    def run(self, blocks: Sequence[Block], efforts: Sequence[int], tune: Callable[[Turn], dict[str, Any]]) -> None:
        """Let `tune` change the config for each block. What it returns joins the block's entry in the report."""
        if not blocks:
            self.job.notes.append(f"{self.name} found no quantized layer to tune.")
            return
        initial, (before, doubt) = state.capture(self.job.config), self._model_loss()
        for record, changed in self._finished:
            state.apply(self.job.config, changed)
            self.records.append(record)
        self._walk(blocks, efforts, tune)
        # A few scores for each sample are weak evidence, and must not overrule the blocks by less than they can show.
        verdict = _verdict(before, self._model_loss()[0], 10 ** (min(doubt, _MOST_DOUBT) / 10))
        if verdict["outcome"] != "kept":
            state.restore(self.job.config, initial)
        self._report(verdict)

    def _walk(self, blocks: Sequence[Block], efforts: Sequence[int], tune: Callable[[Turn], dict[str, Any]]) -> None:
        done = len(self.records)
        left = sum(efforts[done:])
        with (
            self.frontier(self.training, 5 / 8) as training,
            self.frontier(self.held, 1 / 8) as held,
            self.job.progress(range(left), self.name) as bar,
        ):

            def tick(loss: float) -> None:
                bar.set_postfix_str(f"loss {loss:.3g}", refresh=False)
                bar.update()

            for index, block in list(enumerate(blocks))[done:]:
                record = {"name": block.name, "layers": [layer.name for layer in block.layers]}
                if self.job.team.agree(time.monotonic() >= self.deadline):
                    self.records.append(record | {"before": None, "after": None, "outcome": "out of time"})
                    continue
                bar.set_description_str(f"{self.name} {index + 1}/{len(blocks)} {block.name[-30:]}")
                training.advance(block.operations[0])
                held.advance(block.operations[0])
                # A stream of its own for each block, so that a resumed run draws what an unbroken one would.
                seed = self.options.seed * 1_000_003 + index + (self.job.team.rank << 40)
                generator = torch.Generator().manual_seed(seed % (1 << 63))
                seconds = (self.deadline - time.monotonic()) * max(efforts[index], 1) / max(left, 1)
                turn, ticks = Turn(block, training, len(self.training), generator, efforts[index], seconds, tick), bar.n
                self._take(index, record, turn, held, tune)
                bar.set_postfix_str(f"loss {self.records[-1]['after'] or math.nan:.3g}", refresh=False)
                bar.update(ticks + turn.effort - bar.n)
                left -= turn.effort

    def _take(
        self,
        index: int,
        record: dict[str, Any],
        turn: Turn,
        held: qcore.Frontier,
        tune: Callable[[Turn], dict[str, Any]],
    ) -> None:
        job, block = self.job, turn.block
        with qcore.Store(self.options.cache_limit // 8, cache=self.options.cache) as targets:
            initial, before = state.capture(job.config), self.loss(block, held, "quantized", targets)
            record |= tune(turn)
            job.target.constrain(job.graph, job.config)
            state.apply(job.config, job.team.agree(state.portable(state.changes(initial, state.capture(job.config)))))
            after = self.loss(block, held, "quantized", targets)
        if not _is_better(after, before):
            state.restore(job.config, initial)
        record |= _verdict(before, after)
        log.info("%s, %s: loss %.4g -> %.4g, %s", self.name, block.name, before, after, record["outcome"])
        self.records.append(record)
        if self._checkpoint:
            self._checkpoint.save(index, record, state.portable(state.changes(initial, state.capture(job.config))))

    def loss(self, block: Block, frontier: qcore.Frontier, stream: str, targets: qcore.Store) -> float:
        """The error of a block as it would be deployed, on the inputs that one of the streams gives it."""
        error = Error()
        with torch.no_grad(), self.streams["quantized"].frozen() as quantized:
            for index in range(len(frontier)):
                found = quantized.run(frontier.feed(stream, index, block.outputs), block.outputs)
                error.add(float_outputs(block, frontier, index, targets), found)
        return float(error.merged(self.job.team).relative())

    def _model_loss(self) -> tuple[float, float]:
        """The loss at the outputs, and its standard error in dB."""
        team, streams = self.job.team, (self.streams["float"], self.streams["quantized"])
        measures = qcore.compare(*streams, team.share(self.held), self.job.judged(), team=team)
        loss = sum(10 ** (-measure.worst / 10) for measure in measures.values()) / max(len(measures), 1)
        return loss, min((measure.uncertainty for measure in measures.values()), default=0.0)

    def _report(self, verdict: dict[str, Any]) -> None:
        job, outcomes = self.job, [record["outcome"] for record in self.records]
        held_back = 0 if self.training is self.held else self.held.size
        job.details[self.name] = verdict | {"held_back": held_back, "blocks": self.records}
        counts = ", ".join(f"{outcomes.count(outcome)} {outcome}" for outcome in dict.fromkeys(outcomes))
        before, after = (
            f"{-10 * math.log10(verdict[key]):.1f} dB" if verdict[key] else "no figure" for key in ("before", "after")
        )
        whole = "" if verdict["outcome"] == "kept" else ", so all of it was rolled back"
        samples = f"{held_back} held-back samples" if held_back else "the one batch that it was fitted on"
        job.notes.append(f"{self.name} took the model from {before} to {after} on {samples}{whole} (blocks: {counts}).")


def float_outputs(block: Block, frontier: qcore.Frontier, index: int, known: qcore.Store) -> dict[str, Any]:
    """A block's targets for one feed, computed once."""
    if (index, block.outputs[0]) not in known:
        with torch.no_grad():
            known.update(((index, name), value) for name, value in frontier.run("float", index, block.outputs).items())
    return {name: known[index, name] for name in block.outputs}


def _is_better(after: float, before: float) -> bool:
    return math.isfinite(after) and not after > before


def _verdict(before: float, after: float, slack: float = 1.0) -> dict[str, Any]:
    """The loss may grow by the factor `slack`. JSON has no NaN, so a loss that is not finite is None."""
    losses = {key: loss if math.isfinite(loss) else None for key, loss in (("before", before), ("after", after))}
    return losses | {"outcome": "kept" if _is_better(after, before * slack) else "rolled back"}
