"""The frontend: a model's name or folder, as a graph that brings its own reader."""

from __future__ import annotations

import logging
import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from qcore import Graph, InputError, ReaderEntry
from qcore_transformers import attachments, hub, origin, weights
from qcore_transformers.capture import capture, whole_example
from qcore_transformers.gguf_model import open_model
from qcore_transformers.modules import replay
from qcore_transformers.modules.hollow import Hollow
from qcore_transformers.modules.outline import outline_of
from qcore_transformers.pretrained import Loaded, Pretrained, quiet
from qcore_transformers.reader import ProcessorReader, is_raw

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TransformersFrontend:
    """A model of the transformers library: `owner/name[@revision]` on the Hugging Face Hub, a folder or a GGUF.

    The model is the one that `from_pretrained` loads; offline, the Hub's cache serves. If a folder `owner` exists,
    `owner/name` is a path, and `owner/name@main` is the Hub's model.

    - An adapter such as LoRA, alone or beside its base, is merged, which needs peft. The merged layers stay in memory,
      in float32.
    - A part that does not reach the output, such as a vision tower, is left out and named in the summary's first line.
      A `compressed-tensors` folder keeps it in float, and a note says so.
    - Weights that were published in FP8 or MXFP4 are decoded as they are read. Those quantized in any other way, or
      with NaN or infinity, are refused with the tensor's name.

    Where the runtime builds the model itself, as for GGUF and compressed-tensors, each block runs as transformers built
    it. The model is traced for an ONNX file, for a pass that rewrites it, or if its code cannot be run block by block.
    That takes a float32 copy in `TMPDIR`, and seconds for each block.

    An output folder and a saved run get the model's configs, tokenizer, chat templates and licence, the code that
    `auto_map` names, and the configs and weights of the modules in `modules.json`. No other file is copied, and the
    configs lose any paths of your computer. A saved run needs the model's folder no more, and reads recordings or
    images with `--reader processor`.
    """

    #: Whether a model may run the Python code that comes with it.
    trust_remote_code: bool = False

    def load(self, source: Any, data: Any = None) -> Graph:
        return _traced(self._model(source, data))

    def load_untraced(self, source: Any, data: Any = None) -> Graph:
        model = self._model(source, data)
        return _outlined(model) or _traced(model)

    def trace(self, graph: Graph) -> Graph:
        model = origin.model_of(graph, "tracing")
        held = {name: parameter.value(graph) for name, parameter in origin.parameters(graph, "tracing").items()}
        module, found = model.build(weights.widened(held) | dict(origin.unused_parameters(graph)))
        loaded = Loaded(module.requires_grad_(False), module.state_dict(), {}, frozenset(found["missing_keys"]))
        traced, _ = capture(model, module)
        origin.remember(traced, model, loaded, origin.traced_sites(traced, loaded.tensors), {})
        traced.name, traced.left_out, traced.readers = graph.name, graph.left_out, graph.readers
        traced.sources, traced.source_stamps, traced.source_bytes = (
            graph.sources,
            graph.source_stamps,
            graph.source_bytes,
        )
        return traced

    def _model(self, source: Any, data: Any) -> Pretrained:
        if not isinstance(source, str | os.PathLike):
            raise InputError(f"the frontend transformers takes a name or a folder, not a {type(source).__name__}")
        model = open_model(source, self.trust_remote_code)
        if is_raw(model.medium, data):
            ProcessorReader().check(model, Path(data).expanduser())
        return model


def _traced(model: Pretrained) -> Graph:
    loaded = model.load()
    graph, reached = capture(model, loaded.module)
    origin.remember(graph, model, loaded, origin.traced_sites(graph, loaded.tensors), {})
    return _described(graph, model, loaded, reached)


def _outlined(model: Pretrained) -> Graph | None:
    """None for a model that has no repeated blocks, or whose code cannot be run piece by piece."""
    if model.task == "encoder-decoder":
        return None
    loaded = model.load_deferred()
    try:
        with quiet():
            hollow = Hollow(loaded.module)
            outline = outline_of(hollow, loaded.tensors, *whole_example(model, loaded.module))
    except InputError:
        raise
    except Exception as error:  # it runs the model's code
        log.info("%s is traced, as it cannot be run block by block: %r", model, error)
        return None
    graph = outline.graph
    graph.annotations.untraced_by = "transformers"
    origin.remember(graph, model, loaded, outline.sites, outline.experts)
    replay.keep(graph, hollow)
    return _described(graph, model, loaded, set(outline.sites))


def _described(graph: Graph, model: Pretrained, loaded: Loaded, reached: set[str]) -> Graph:
    if absent := loaded.absent & reached:
        raise model.lacks(min(absent))

    @dataclass(frozen=True)
    class OwnReader(ProcessorReader):
        def model(self, graph: Graph) -> Pretrained:
            return model

    graph.name = type(loaded.module).__name__
    graph.left_out = [*_left_out(graph, loaded, reached), *attachments.modules(model.files)]
    weight_files = [*model.checkpoint, *model.adapter_files]
    graph.source_bytes = sum(file.stat().st_size for file in weight_files)
    graph.sources = (*weight_files, *model.paths.values(), *hub.folder_of(model.base).glob("*.index.json"))
    graph.readers = (ReaderEntry("processor", OwnReader, partial(is_raw, model.medium)),)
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
