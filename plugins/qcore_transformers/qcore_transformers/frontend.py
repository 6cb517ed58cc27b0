"""The frontend: a model's name or folder, as a graph that brings its own reader."""

from __future__ import annotations

import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from qcore import Graph, InputError, ReaderEntry
from qcore_transformers import hub, origin
from qcore_transformers.capture import capture
from qcore_transformers.pretrained import Pretrained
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
        module = model.module()
        graph = capture(model, module)
        origin.remember(graph, model, module)
        graph.name = type(module).__name__
        graph.sources = (*model.checkpoint, *(model.folder / name for name in hub.side_files(model.folder)))
        graph.readers = (ReaderEntry("processor", OwnReader, accepts),)
        return graph
