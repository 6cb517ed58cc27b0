"""How many samples a measurement needs. It follows from the samples themselves, and never from the clock."""

from __future__ import annotations

import math

from torch import Tensor

from qcore.data.padding import without_padding
from qcore.pipeline.job import Job

#: Where a model has an output for each token, this many tokens say as much as one sample of another model.
_TOKENS_IN_A_SAMPLE = 64
#: Fewer samples than this give no standard error, however long they are.
FEWEST_CHECKED = 8


def enough_samples(job: Job, usual: int, fewest: int = 1) -> int:
    """The `usual` number, or fewer of long texts."""
    worth = max(_tokens_per_sample(job) / _TOKENS_IN_A_SAMPLE, 1)
    return max(math.ceil(usual / worth), min(fewest, usual))


def _tokens_per_sample(job: Job) -> float:
    feed, info = job.samples[0], job.value_info()
    shapes = (info[name].shape for name in job.graph.outputs if name in info)
    lengths = {shape[1] for shape in shapes if len(shape) == 3}
    for ids in feed.values():
        if isinstance(ids, Tensor) and ids.ndim == 2 and not ids.is_floating_point() and ids.shape[1] in lengths:
            return without_padding(feed, ids[..., None]).numel() / len(ids)
    return 1
