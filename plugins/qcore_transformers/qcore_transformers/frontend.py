"""The frontend: a model's name or folder, as a graph that brings its own reader."""

from __future__ import annotations

import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from qcore import Graph, InputError, ReaderEntry
from qcore_transformers import attachments, hub, origin, weights
from qcore_transformers.capture import capture
from qcore_transformers.pretrained import Loaded, Pretrained
from qcore_transformers.reader import ProcessorReader, is_raw


@dataclass(frozen=True)
class TransformersFrontend:
    """A model of the transformers library: `owner/name[@revision]` on the Hugging Face Hub, or a folder."""

    #: Whether a model may run the Python code that comes with it.
    trust_remote_code: bool = False

    def load(self, source: Any, data: Any = None) -> Graph:
        if not isinstance(source, str | os.PathLike):
            raise InputError(f"the frontend transformers takes a name or a folder, not a {type(source).__name__}")
        model = Pretrained(hub.full_name(source), self.trust_remote_code)
        accepts = partial(is_raw, model.medium)

        @dataclass(frozen=True)
        class OwnReader(ProcessorReader):
            def model(self, graph: Graph) -> Pretrained:
                return model

        if accepts(data):
            OwnReader().check(model, Path(data).expanduser())
        loaded = model.load()
        graph, reached = capture(model, loaded.module)
        if absent := loaded.absent & reached:
            raise model.lacks(min(absent))
        origin.remember(graph, model, loaded)
        graph.name = type(loaded.module).__name__
        graph.left_out = [*_left_out(graph, loaded, reached), *attachments.modules(model.files)]
        weight_files = [*model.checkpoint, *model.adapter_files]
        graph.source_bytes = sum(file.stat().st_size for file in weight_files)
        graph.sources = (*weight_files, *model.paths.values(), *hub.folder_of(model.base).glob("*.index.json"))
        graph.readers = (ReaderEntry("processor", OwnReader, accepts),)
        return graph


def _left_out(graph: Graph, loaded: Loaded, reached: set[str]) -> list[str]:
    """The parts of the checkpoint that the module has no place for, and those that it does not run."""
    width = origin.stored_type(graph).itemsize
    idle = {
        name: parameter.numel() * width
        for name, parameter in loaded.module.named_parameters()
        if name not in reached and name not in loaded.absent
    }
    # As a larger model's checkpoint names them.
    prefixed = {f"{loaded.module.base_model_prefix}.{name}" for name in reached}
    return weights.parts({**loaded.dropped, **idle}, reached | prefixed)
