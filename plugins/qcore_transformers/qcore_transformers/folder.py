"""The backend `onnx-folder`: ONNX files beside the model's config and tokenizer, as optimum lays them out."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import qcore
from qcore import Graph, InputError, QuantConfig, Recipe, Registry
from qcore.onnx import OnnxRunner, onnx_side_files
from qcore.pipeline import Export, WrittenFile
from qcore_transformers import attachments, browser, origin
from qcore_transformers.capture import IMAGE_EMBEDS, PAST, TEXT_EMBEDS
from qcore_transformers.card import model_card
from qcore_transformers.cutting import FirstStep, Towers, decoder_of, encoder_of, restricted, tower_of
from qcore_transformers.genai import GENAI_CONFIG, write_genai_config

_USER, _FOR_BROWSER = "the backend onnx-folder", "a folder for transformers.js"
#: The graphs of a folder, each by its name, with what cuts it from the whole model.
Parts = dict[str, Callable[[Graph], Graph]]
_WHOLE: Parts = {"model": lambda graph: graph}
_ENCODER_DECODER: Parts = {"encoder_model": encoder_of, "decoder_model_merged": decoder_of}
_TOWERS: Parts = {"text_model": partial(tower_of, TEXT_EMBEDS), "vision_model": partial(tower_of, IMAGE_EMBEDS)}


@dataclass(frozen=True)
class OnnxFolder:
    """A model folder for optimum, sentence-transformers, ONNX Runtime GenAI and transformers.js.

    Its ONNX files are written as by onnxruntime.
    """

    #: Use the full range of weight codes, which only CPUs with VNNI, and Arm, sum without saturating.
    assume_vnni: bool = False
    #: Lay the folder out for transformers.js: `onnx/model_quantized.onnx` or `onnx/model_q4.onnx` for `model.onnx`.
    browser: bool = False

    def _runtime(self, registry: Registry) -> qcore.Backend:
        options = {"assume_vnni": self.assume_vnni, "web": self.browser}
        backend: qcore.Backend = registry.build(qcore.BackendEntry, "onnxruntime", **options)
        return backend

    @property
    def target(self) -> qcore.Target:
        return self._runtime(Registry(discover=False)).target

    def validate(self, model: Any, data: Any, recipe: Recipe) -> None:
        if self.browser:
            origin.model_of(model, _FOR_BROWSER)

    def side_files(self, graph: Graph, path: Path) -> list[Path]:
        dtypes = browser.SUFFIXES if self.browser else [None]
        models = [path / name for dtype in dtypes for name in _file_names(graph, dtype)]
        data = [file for model in models for file in onnx_side_files(_for_the_hub(graph), model)]
        genai = [path / GENAI_CONFIG] if _is_decoder(graph) else []
        names = {*origin.files(graph), *attachments.READ_BY_LOADERS} if origin.is_known(graph) else origin.files(graph)
        return [*models, *data, *genai, *(path / name for name in sorted(names))]

    def left_out(self, graph: Graph) -> list[str]:
        return [part for part in graph.left_out if part not in attachments.modules(graph.attachments)]

    def write(self, graph: Graph, config: QuantConfig, path: Path, registry: Registry) -> list[str]:
        dtype = browser.dtype_of(config) if self.browser else None
        names, notes = _file_names(graph, dtype), []
        attachments.write(origin.files(graph), path)
        for name, cut in zip(names, _parts(graph).values(), strict=True):
            part, file = cut(graph), path / name
            file.parent.mkdir(exist_ok=True)
            notes += self._runtime(registry).write(_for_the_hub(part), restricted(config, part), file, registry)
        if _is_decoder(graph):
            write_genai_config(origin.model_of(graph, _USER), graph, path, names[0])
        if dtype:
            model = origin.model_of(graph, _FOR_BROWSER)
            browser.write_configs(model, path, names, dtype)
            notes += browser.write_tokenizer(model, path)
        return list(dict.fromkeys(notes))

    def card(self, result: qcore.Result, exports: Sequence[Export], earlier: str) -> str:
        return model_card(result, exports, earlier, library="transformers.js" if self.browser else "optimum")

    def open(self, file: WrittenFile) -> qcore.Runner:
        layouts = [_file_names(file.graph, dtype) for dtype in (None, *browser.SUFFIXES)]
        names = next((names for names in layouts if (file.path / names[0]).exists()), layouts[0])
        if missing := [name for name in names if not (file.path / name).is_file()]:
            raise InputError(f'"{file.path}" has no {missing[0]}; for a folder of another kind, give its --backend')
        runners = [OnnxRunner(replace(file, path=file.path / name)) for name in names]
        if _parts(file.graph) is _TOWERS:
            return Towers(runners)
        return runners[0] if len(runners) == 1 else FirstStep(runners[0], runners[1])

    def open_float(self, file: WrittenFile, scratch: Path) -> qcore.Runner:
        self.write(file.graph, QuantConfig(), scratch, file.registry)
        return self.open(replace(file, path=scratch))


def _for_the_hub(graph: Graph) -> Graph:
    """optimum and transformers.js fetch a file of weights only under this name."""
    named = copy.copy(graph)
    named.annotations = replace(graph.annotations, weights_ending="_data")
    return named


def _parts(graph: Graph) -> Parts:
    if not origin.is_known(graph):
        return _WHOLE
    if graph.outputs.keys() == {TEXT_EMBEDS, IMAGE_EMBEDS}:
        return _TOWERS
    return _ENCODER_DECODER if "decoder_input_ids" in graph.inputs else _WHOLE


def _file_names(graph: Graph, dtype: str | None) -> list[str]:
    """As transformers.js has them for a `dtype`, or else as optimum does."""
    return [browser.file_name(name, dtype) if dtype else f"{name}.onnx" for name in _parts(graph)]


def _is_decoder(graph: Graph) -> bool:
    return origin.is_known(graph) and f"{PAST}.0.key" in graph.inputs
