"""The walk that the passes share: block after block, each judged on held-back samples and undone if it got worse."""

from __future__ import annotations

import logging
import math
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, Protocol

import torch

import qcore
from qcore import Block, InputError
from qcore.accuracy import Sqnr, Trial
from qcore.execute import Frontier, GraphBlock, ProcessGroup, Store
from qcore.graph import release_freed
from qcore_blocktune import state
from qcore_blocktune.blocks import split_into_blocks
from qcore_blocktune.checkpoint import Checkpoint, check_folder
from qcore_blocktune.loss import comparable
from qcore_blocktune.ties import Ties
from qcore_blocktune.verdict import hold_back, sentence, verdict

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class SweepOptions:
    #: Glob patterns: only the blocks that hold an operation or a weight of such a name are tuned.
    layers: tuple[str, ...] = ()
    #: The most batches that are fitted on.
    steps: int | None = None
    #: The most samples that are fitted on, whatever the size of a batch.
    samples: int | None = None
    #: Where the values between blocks wait: auto, device, cpu or disk.
    cache: Literal["auto", "device", "cpu", "disk"] = "auto"
    #: The bytes past which "auto" moves those values to disk.
    cache_limit: int = 256 << 20
    #: Seconds after which no more is tuned.
    time_limit: float | None = None
    #: A folder in which finished blocks are kept, and from which a killed run goes on. Without it, a long run keeps
    #: them in the user's cache until its file is written.
    checkpoint: Path | None = None
    #: The same seed gives the same result on one machine.
    seed: int = 0

    def __post_init__(self) -> None:
        self.require("steps", "samples", "time_limit", above=0)
        self.require("cache_limit", "seed", least=0)

    def validate(self, job: qcore.Job) -> None:
        """Refuse a mistyped pattern or folder before the passes ahead of this one have taken their time."""
        job.layers(self.layers)
        if self.checkpoint:
            check_folder(self.checkpoint)

    def blocks(self, job: qcore.Job, size: int | None = None, *, overlap: bool = False) -> list[GraphBlock]:
        """The blocks that `layers` chooses."""
        graph, config = job.graph, job.config
        return split_into_blocks(
            graph, config, size=size, overlap=overlap, layers=self.layers, registry=job.registry, device=job.device
        )

    def require(self, *names: str, above: float = -math.inf, least: float = -math.inf) -> None:
        for name in names:
            if (value := getattr(self, name)) is not None and not (above < value < math.inf and value >= least):
                bound = f"above {above:g}" if above > least else f"at least {least:g}"
                raise InputError(f'"{name}" must be finite and {bound}, not {value}')


class BlockInputs(Protocol):
    """The values just before a block, in the streams "float" and "quantized", for each of this process's feeds."""

    def __len__(self) -> int: ...

    def feed(self, stream: str, index: int, names: Iterable[str], /) -> dict[str, Any]:
        """The values of these names."""

    def masks(self, index: int) -> Mapping[str, Any]:
        """What `real_rows` needs to tell a feed's padding."""


@dataclass(frozen=True)
class BlockTask:
    """What a pass is given to tune one block with."""

    block: Block
    #: Its inputs on the training samples.
    inputs: BlockInputs
    processes: ProcessGroup
    #: The training feeds of all processes together.
    feeds: int
    generator: torch.Generator
    #: The block's share of the work, and of the time that is left.
    effort: int
    seconds: float
    #: Call it after each unit of effort, with the loss.
    tick: Callable[[float], None]
    #: How many of the feeds, at the end, are synthetic.
    synthetic: int = 0


#: Changes the config for one block. What it returns joins the block's entry in the report.
Tune = Callable[[BlockTask], dict[str, Any]]


class Sweep:
    def __init__(self, job: qcore.Job, name: str, options: SweepOptions) -> None:
        self.job, self.name, self.options = job, name, options
        self.deadline = time.monotonic() + (options.time_limit or math.inf)
        self.training, self.held = hold_back(job, options.steps)
        if options.samples and self.training.size > options.samples:
            self.training = self.training.first(options.samples)
        if len(self.training) < job.team.size:
            raise InputError(
                f"{name} has {len(self.training)} batches to fit on, fewer than the {job.team.size} processes; "
                "give more samples or a smaller --batch-size"
            )
        self.streams = {"float": job.executor(quantized=False), "quantized": job.executor()}
        self.ties = Ties(self.streams["quantized"].layers())
        self.records: list[dict[str, Any]] = []
        self.checkpoint = Checkpoint(options.checkpoint, name, job, asdict(options)) if job.team.leads else None

    def finished(self) -> Iterator[tuple[dict[str, Any], dict[Any, Any]]]:
        """What the checkpoint holds, one block at a time."""
        saved = self.checkpoint.finished() if self.checkpoint else iter(())
        while block := self.job.team.agree(next(saved, None)):
            yield block

    def frontier(self, samples: qcore.Samples, share: float, *streams: str) -> Frontier:
        """A frontier of this process's part of the samples, with a share of the cache."""
        chosen = {name: self.streams[name] for name in streams or self.streams}
        limit = int(self.options.cache_limit * share)
        return Frontier(chosen, self.job.team.share(samples), cache=self.options.cache, cache_limit=limit)

    def generator(self, index: int) -> torch.Generator:
        """A stream of its own for each block and process, so that a resumed run draws what an unbroken one would."""
        seed = self.options.seed * 1_000_003 + index + (self.job.team.rank << 40)
        return torch.Generator().manual_seed(seed % (1 << 63))

    def run(self, blocks: Sequence[Block], efforts: Sequence[int], tune: Tune) -> None:
        """Tune each block, and then judge the whole."""
        if not blocks:
            self.job.notes.append(f"{self.name} found no quantized layer to tune.")
            return
        with self.job.trial() as trial:
            for record, changed in self.finished():
                self._apply(changed)
                self.records.append(record)
            self._walk(blocks, efforts, tune)
            release_freed()
            outcomes = Counter(record["outcome"] for record in self.records)
            counts = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.items())
            self.conclude(trial, {"blocks": self.records}, f"blocks: {counts}")

    def conclude(self, trial: Trial, details: dict[str, Any], remark: str) -> None:
        """Keep the pass's work unless it made the whole model worse, and report which it was."""
        job, before, after = self.job, trial.before.noise, trial.after.noise
        # A few scores for each sample are weak evidence, and must not overrule the fit by less than they can show.
        found = verdict(before, after, trial.before.uncertainty_db)
        if found["outcome"] == "kept":
            trial.keep()
        held_back = 0 if self.training is self.held else self.held.size
        job.details[self.name] = found | {"held_back": held_back} | details
        job.notes.append(f"{sentence(self.name, before, after, kept=trial.kept, held_back=held_back)} ({remark}).")

    def _apply(self, changed: state.State) -> None:
        state.apply(self.job.config, changed)
        self.job.target.constrain(self.job.graph, self.job.config)
        if self.job.graph.annotations.untraced_by:  # its weights are on disk, and so their codes go there too
            state.put_on_disk(self.job.config, changed)
            release_freed()

    def _walk(self, blocks: Sequence[Block], efforts: Sequence[int], tune: Tune) -> None:
        done = len(self.records)
        left, feeds = sum(efforts[done:]), len(self.training)
        synthetic = feeds - len(self.training.without(self.job.synthetic))
        with (
            self.frontier(self.training, 5 / 8) as training,
            self.frontier(self.held, 1 / 8) as held,
            self.job.progress(range(left), self.name) as bar,
        ):

            def tick(loss: float) -> None:
                bar.set_postfix_str(f"loss {loss:.3g}", refresh=False)
                bar.update()

            for block in blocks[:done] if done < len(blocks) else ():  # one by one, so each weight is read once
                training.advance(block.operations[0])
                held.advance(block.operations[0])
            for index, block in list(enumerate(blocks))[done:]:
                record = {"name": block.name, "layers": list(dict.fromkeys(layer.name for layer in block.layers))}
                if self.job.team.agree(time.monotonic() >= self.deadline):
                    self.records.append(record | {"before": None, "after": None, "outcome": "out of time"})
                    continue
                bar.set_description_str(f"{self.name} {index + 1}/{len(blocks)} {block.name[-30:]}")
                training.advance(block.operations[0])
                held.advance(block.operations[0])
                effort, ticks = efforts[index], bar.n
                seconds = (self.deadline - time.monotonic()) * max(effort, 1) / max(left, 1)
                generator = self.generator(index)
                task = BlockTask(block, training, self.job.team, feeds, generator, effort, seconds, tick, synthetic)
                self._tune_block(index, record, task, held, tune)
                bar.set_postfix_str(f"loss {self.records[-1]['after'] or math.nan:.3g}", refresh=False)
                bar.update(ticks + effort - bar.n)
                left -= effort

    def _tune_block(self, index: int, record: dict[str, Any], task: BlockTask, held: BlockInputs, tune: Tune) -> None:
        job, block = self.job, task.block
        # A trial of the job would copy the whole graph for each block, and its state is what a checkpoint holds.
        capture = partial(state.capture, job.config, self.ties.reach(block.operations))
        with Store(self.options.cache_limit // 8, cache=self.options.cache) as targets:
            initial, before = capture(), self.loss(block, held, "quantized", targets)
            record |= tune(task)
            self._apply(job.team.agree(state.changes(initial, capture())))
            after = self.loss(block, held, "quantized", targets)
        record |= verdict(before, after)
        if record["outcome"] != "kept":
            self._apply(initial)
        log.info("%s, %s: loss %.4g -> %.4g, %s", self.name, block.name, before, after, record["outcome"])
        self.records.append(record)
        if self.checkpoint:
            self.checkpoint.save(index, record, state.changes(initial, capture()))

    def loss(self, block: Block, inputs: BlockInputs, stream: str, targets: Store) -> float:
        """The mean share of noise in a block's outputs as it would be deployed, on the inputs of one of the streams."""
        own: dict[str, Sqnr] = defaultdict(Sqnr.whole)
        with torch.no_grad(), block.frozen():
            for index in range(len(inputs)):
                found = block.run(inputs.feed(stream, index, block.inputs), quantized=True)
                expected = float_outputs(block, inputs, index, targets)
                for name, target, given in comparable(inputs.masks(index), expected, found):
                    own[name].accumulate(target, given)
        total, *others = self.job.team.gather(own)
        for theirs in others:
            for name, sqnr in theirs.items():
                total[name].merge(sqnr)
        shares = [sqnr.share if sqnr.signal else sqnr.noise for sqnr in total.values()]
        return statistics.fmean(shares) if shares else 0.0


def float_outputs(block: Block, inputs: BlockInputs, index: int, known: Store) -> dict[str, Any]:
    """A block's targets for one feed, computed once."""
    if (index, block.outputs[0]) not in known:
        with torch.no_grad():
            outputs = block.run(inputs.feed("float", index, block.inputs), quantized=False)
        known.update(((index, name), value) for name, value in outputs.items())
    return {name: known[index, name] for name in block.outputs}
