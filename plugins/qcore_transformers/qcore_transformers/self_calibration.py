"""The pass `self-calibrate`: text that a decoder writes itself, for tuning to fit on."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import qcore
from qcore import InputError
from qcore.execute import quick_products
from qcore.pipeline import Effort, ModelSize, graph_parts
from qcore_transformers import origin
from qcore_transformers.capture import feed_for
from qcore_transformers.decoding import Decoder, decoder_of

#: Many short texts cover more subjects than a few long ones.
_LENGTH = 128
#: The key-value cache of the texts that are written together may take as much as a few of the largest weight, which
#: tuning needs too, within these bounds. Each further group of texts reads all weights again for every token.
_LEAST_CACHE, _MOST_CACHE, _WEIGHTS_IN_CACHE = 256 << 20, 1 << 30, 4
_TOKENS_IN_A_FEED = 512
#: Tuning gets one opening for so many tokens of the samples.
_TOKENS_PER_OPENING = 8
#: Writing a token and then tuning on it takes as long as this many float passes.
_PASSES = 8


@dataclass(frozen=True)
class SelfCalibrate:
    """Let a decoder write texts from random first tokens, which tuning then fits on beside the samples.

    Error feedback moves a weight's error to where the calibration text has no signal, and other kinds of text may have
    it there. The model's own texts are as varied as what it was trained on. Nothing is judged on them. An encoder of
    text writes none, and is tuned on the samples alone.

    It also adds *openings*: texts of a single token. A decoder turns a text's first token into an attention sink, which
    all later tokens read. With one first token in each window, tuning would lose the sink for some texts, and with it
    all their accuracy. A model that begins every text with the same token needs none, and a recurrent one gets none.
    """

    #: How many tokens it writes for each token of the samples.
    share: float = 0.35
    #: The same seed gives the same texts on one machine.
    seed: int = 0

    def __post_init__(self) -> None:
        if not 0 < self.share < math.inf:
            raise InputError(f'"share" must be finite and above 0, not {self.share}')

    def validate(self, job: qcore.Job) -> None:
        is_decoder = origin.is_known(job.graph) and "input_ids" in job.graph.inputs and "logits" in job.graph.outputs
        if not (_only_reads(job) or (is_decoder and decoder_of(job))):
            raise InputError('the pass "self-calibrate" needs a decoder from transformers, with its key-value cache')

    def estimate(self, job: qcore.Job, size: ModelSize) -> Effort:
        return Effort(0 if _only_reads(job) or job.synthetic else _PASSES * self.share * size.tokens * size.products)

    def run(self, job: qcore.Job) -> None:
        if _only_reads(job):
            return
        if not job.synthetic:  # the job of another file from the same run may have written them
            texts = job.team.agree(self._texts(job) if job.team.leads else None)
            assert texts is not None
            parts = [*texts.split(_TOKENS_IN_A_FEED // texts.shape[1]), *self._openings(job, texts)]
            feeds = [feed_for(job.graph, {"input_ids": part}) for part in parts]
            job.synthetic = qcore.read_samples(feeds, job.graph, registry=job.registry)
        count = sum(feed["input_ids"].numel() for feed in job.synthetic if feed["input_ids"].shape[1] > 1)
        job.notes.append(f"Tuning also fitted on {count:,} tokens that the model wrote itself.")

    def _openings(self, job: qcore.Job, texts: Tensor) -> Sequence[Tensor]:
        """Different tokens of the samples and the texts, in feeds of the shape [count, 1]."""
        given, decoder = _rows(job), decoder_of(job)
        assert decoder is not None
        # transformers pads each text to a whole chunk of the recurrence, so an opening would cost as much as 64 tokens.
        if _begin_alike(given) or decoder.is_recurrent:
            return ()
        tokens = torch.cat([*given, texts.flatten()]).unique()
        order = torch.randperm(len(tokens), generator=torch.Generator().manual_seed(self.seed))
        count = math.ceil(sum(map(len, given)) / _TOKENS_PER_OPENING)
        return list(tokens[order[:count], None].split(_TOKENS_IN_A_FEED))

    def _texts(self, job: qcore.Job) -> Tensor:
        given = _rows(job)
        length = min(_LENGTH, max(map(len, given)))
        count = math.ceil(self.share * sum(map(len, given)) / length)
        generator = torch.Generator().manual_seed(self.seed)
        vocabulary = job.value_info()["logits"].shape[-1]
        starts = torch.randint(vocabulary, (count, 1), generator=generator)
        if _begin_alike(given):
            starts = torch.cat([given[0][:1].expand(count, 1), starts], 1)
        file = job.checkpoints.folder(*graph_parts(job.graph), starts, length, self.seed) / "texts.npy"
        if file.exists():
            return torch.from_numpy(np.load(file))
        texts = self._continued(job, starts, length, generator)
        job.checkpoints.save(file, partial(_save, texts, file))
        return texts

    def _continued(self, job: qcore.Job, starts: Tensor, length: int, generator: torch.Generator) -> Tensor:
        decoder, count = decoder_of(job), len(starts)
        assert decoder is not None
        largest = max(weight.nbytes for weight in job.graph.constants.values())
        room = max(_LEAST_CACHE, min(_WEIGHTS_IN_CACHE * largest, _MOST_CACHE), largest)
        together = max(room // (length * decoder.cache_bytes), 1)
        parts = starts.tensor_split(math.ceil(count / together))
        with job.progress(range(len(parts) * (length - starts.shape[1])), "writing text") as bar, quick_products():
            return torch.cat([_write(decoder, part, length, generator, bar.update) for part in parts])


def _rows(job: qcore.Job) -> list[Tensor]:
    return [row for feed in job.samples for row in feed["input_ids"]]


def _begin_alike(rows: Sequence[Tensor]) -> bool:
    """Whether the model has a token with which it begins every text."""
    return len(rows) > 1 and len({int(row[0]) for row in rows}) == 1


def _only_reads(job: qcore.Job) -> bool:
    is_of_text = origin.is_known(job.graph) and "input_ids" in job.graph.inputs
    return is_of_text and origin.model_of(job.graph, "self-calibrate").task == "encoder"


def _save(texts: Tensor, file: Path) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with qcore.FilePlan(force=True).write(file) as scratch:
        np.save(scratch, texts.numpy())


@torch.no_grad()
def _write(
    decoder: Decoder, tokens: Tensor, length: int, generator: torch.Generator, tick: Callable[[], object]
) -> Tensor:
    """Continue each row up to `length`, drawing from the float model's own probabilities."""
    cache = None
    while tokens.shape[1] < length:
        logits, cache = decoder.step(tokens, cache)
        bounds = logits.softmax(-1).cpu().cumsum(-1)
        drawn = torch.searchsorted(bounds, torch.rand(len(tokens), 1, generator=generator) * bounds[:, -1:])
        tokens = torch.cat([tokens, drawn], 1)
        tick()
    return tokens
