"""The pass `self-calibrate`: text that a decoder writes itself, for tuning to fit on."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

import qcore
from qcore import Graph, InputError
from qcore_transformers.capture import PAST, PRESENT, feed_for

#: Many short texts cover more subjects than a few long ones.
_LENGTH = 128
#: The most that the key-value cache of the texts that are written together may take.
_CACHE_BYTES = 1 << 30
_TEXTS_IN_A_FEED = 4


@dataclass(frozen=True)
class SelfCalibrate:
    """Let a decoder write texts from random first tokens, which tuning then fits on beside the samples.

    Error feedback moves a weight's error to where the calibration text has no signal, and other kinds of text may have
    it there. The model's own texts are as varied as what it was trained on. Nothing is judged on them.
    """

    #: How many tokens it writes for each token of the samples.
    share: float = 0.5
    #: The same seed gives the same texts on one machine.
    seed: int = 0

    def __post_init__(self) -> None:
        if not 0 < self.share < math.inf:
            raise InputError(f'"share" must be finite and above 0, not {self.share}')

    def validate(self, job: qcore.Job) -> None:
        if f"{PAST}.0.key" not in job.graph.inputs:
            raise InputError('the pass "self-calibrate" needs a decoder from transformers, with its key-value cache')

    def run(self, job: qcore.Job) -> None:
        given = [row for feed in job.samples for row in feed["input_ids"]]
        length = min(_LENGTH, max(map(len, given)))
        count = math.ceil(self.share * sum(map(len, given)) / length)
        generator = torch.Generator().manual_seed(self.seed)
        vocabulary = job.value_info()["logits"].shape[-1]
        starts = torch.randint(vocabulary, (count, 1), generator=generator)
        if len(given) > 1 and len({int(row[0]) for row in given}) == 1:  # the token with which the model begins a text
            starts = torch.cat([given[0][:1].expand(count, 1), starts], 1)
        together = max(_CACHE_BYTES // (length * _cache_bytes(job.graph)), 1)
        texts = torch.cat([_write(job, part, length, generator) for part in starts.split(together)])
        feeds = [feed_for(job.graph, {"input_ids": part}) for part in texts.split(_TEXTS_IN_A_FEED)]
        job.synthetic = qcore.read_samples(feeds, job.graph, registry=job.registry)
        job.notes.append(f"Tuning also fitted on {texts.numel():,} tokens that the model wrote itself.")


def _cache_bytes(graph: Graph) -> int:
    """For one token, in float32."""
    shapes = (kind.shape or () for name, kind in graph.inputs.items() if name.startswith(PAST))
    return sum(4 * int(heads or 0) * int(features or 0) for _, heads, _, features in shapes)


@torch.no_grad()
def _write(job: qcore.Job, tokens: Tensor, length: int, generator: torch.Generator) -> Tensor:
    """Continue each row up to `length`, drawing from the float model's own probabilities."""
    executor, feed = job.executor(quantized=False), feed_for(job.graph, {"input_ids": tokens})
    for position in job.progress(range(tokens.shape[1], length), "writing text"):
        outputs = executor.run(feed)
        bounds = outputs["logits"][:, -1].softmax(-1).cpu().cumsum(-1)
        drawn = torch.searchsorted(bounds, torch.rand(len(tokens), 1, generator=generator) * bounds[:, -1:])
        tokens = torch.cat([tokens, drawn], 1)
        following = {name.replace(PRESENT, PAST): value for name, value in outputs.items()} | {
            "input_ids": drawn,
            "attention_mask": torch.ones_like(tokens),
            "position_ids": torch.full_like(drawn, position),
        }
        feed = {name: following[name] for name in job.graph.inputs}
    return tokens
