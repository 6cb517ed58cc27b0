"""The model of a saved run of format 2, which reads its files from a folder that may have changed since."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

import qcore
from qcore import Graph, InputError
from qcore_transformers import attachments, hub
from qcore_transformers.capture import feed_for, first_call
from qcore_transformers.pretrained import Pretrained

#: The key in `Graph.metadata` under which that format has the name and the size of each of the model's files.
_FILES = "model_files"
#: Enough positions for another rotary embedding to show.
_TOKENS = 16
#: The most that the outputs may differ by rounding, as a share of their norm.
_ROUNDING = 1e-4


def find(graph: Graph, name: str) -> Pretrained:
    """The model of that name, if its files have the sizes that they had."""
    model, sizes = Pretrained(name), defaultdict(set)
    for file, size in graph.metadata.get(_FILES, ()):
        sizes[file].add(size)
    if not (model.folder / hub.CONFIG).is_file():
        raise _unfit(model, "is gone")
    travelling = {path.name: path for path in model.paths.values()}
    for file, known in sizes.items():
        path = travelling.get(file, model.folder / file)
        has_changed = path.stat().st_size not in known if path.is_file() else file in attachments.NAMED_FILES
        if has_changed and Path(name).is_absolute():  # a commit on the Hub cannot change
            raise _unfit(model, f'has another "{file}" now')
    return model


def check_config(graph: Graph, model: Pretrained, weights: Mapping[str, Tensor]) -> None:
    """A setting can change while its file keeps its size. With the run's weights, the config must give its outputs."""
    if "input_ids" not in graph.inputs or "decoder_input_ids" in graph.inputs or model.has_own_code:
        return
    try:
        module, found = model.build(weights)
    except InputError as error:
        raise _unfit(model, "has a config for other weights now") from error
    if found["mismatched_keys"] or found["unexpected_keys"]:
        raise _unfit(model, "has a config for other weights now")
    if any("pooler." not in name for name in found["missing_keys"]):  # the graph holds them only in another form
        return
    feed = feed_for(graph, {"input_ids": torch.arange(3, 3 + _TOKENS)[None]})
    name, expected = next(iter(first_call(module, feed).items()))
    if (qcore.Executor(graph.copy()).run(feed)[name] - expected).norm() > _ROUNDING * expected.norm():
        raise _unfit(model, "has a config that computes other outputs now")


def _unfit(model: Pretrained, cause: str) -> InputError:
    return InputError(
        f'this run was saved by an earlier qcore, and takes its config and tokenizer from "{model}", which {cause}; '
        "put the model back as it was, or quantize it again"
    )
