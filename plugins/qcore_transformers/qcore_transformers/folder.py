"""The backend `onnx-folder`: ONNX files beside the model's config and tokenizer, as optimum lays them out."""

from __future__ import annotations

import copy
from dataclasses import dataclass, replace
from pathlib import Path

import qcore
from qcore import Graph, InputError, QuantConfig, Registry
from qcore.onnx import OnnxRunner, onnx_side_files
from qcore.pipeline import WrittenFile
from qcore_transformers import attachments, origin
from qcore_transformers.capture import PAST
from qcore_transformers.cutting import FirstStep, decoder_of, encoder_of, restricted
from qcore_transformers.genai import GENAI_CONFIG, write_genai_config

_MODEL, _ENCODER, _DECODER = "model.onnx", "encoder_model.onnx", "decoder_model_merged.onnx"


@dataclass(frozen=True)
class OnnxFolder:
    """A model folder for optimum, sentence-transformers and ONNX Runtime GenAI, written as by onnxruntime."""

    #: Use the full range of weight codes, which only CPUs with VNNI, and Arm, sum without saturating.
    assume_vnni: bool = False

    def _runtime(self, registry: Registry) -> qcore.Backend:
        backend: qcore.Backend = registry.build(qcore.BackendEntry, "onnxruntime", assume_vnni=self.assume_vnni)
        return backend

    @property
    def target(self) -> qcore.Target:
        return self._runtime(Registry(discover=False)).target

    def side_files(self, graph: Graph, path: Path) -> list[Path]:
        models = [path / name for name in ((_ENCODER, _DECODER) if _is_in_two(graph) else (_MODEL,))]
        data = [file for model in models for file in onnx_side_files(_for_the_hub(graph), model)]
        genai = [path / GENAI_CONFIG] if _is_decoder(graph) else []
        names = {*origin.files(graph), *attachments.READ_BY_LOADERS} if origin.is_known(graph) else origin.files(graph)
        return [*models, *data, *genai, *(path / name for name in sorted(names))]

    def left_out(self, graph: Graph) -> list[str]:
        return [part for part in graph.left_out if part not in attachments.modules(graph.attachments)]

    def write(self, graph: Graph, config: QuantConfig, path: Path, registry: Registry) -> list[str]:
        attachments.write(origin.files(graph), path)
        if _is_decoder(graph):
            write_genai_config(origin.model_of(graph, "the backend onnx-folder"), graph, path, _MODEL)
        files = {_ENCODER: encoder_of(graph), _DECODER: decoder_of(graph)} if _is_in_two(graph) else {_MODEL: graph}
        notes = []
        for name, part in files.items():
            notes += self._runtime(registry).write(_for_the_hub(part), restricted(config, part), path / name, registry)
        return list(dict.fromkeys(notes))

    def open(self, file: WrittenFile) -> qcore.Runner:
        names = (_ENCODER, _DECODER) if (file.path / _ENCODER).exists() else (_MODEL,)
        if missing := [name for name in names if not (file.path / name).is_file()]:
            raise InputError(f'"{file.path}" has no {missing[0]}; for a folder of another kind, give its --backend')
        runners = [OnnxRunner(replace(file, path=file.path / name)) for name in names]
        return runners[0] if len(runners) == 1 else FirstStep(runners[0], runners[1])

    def open_float(self, file: WrittenFile, scratch: Path) -> qcore.Runner:
        self.write(file.graph, QuantConfig(), scratch, file.registry)
        return self.open(replace(file, path=scratch))


def _for_the_hub(graph: Graph) -> Graph:
    """optimum and transformers.js fetch a file of weights only under this name."""
    named = copy.copy(graph)
    named.annotations = replace(graph.annotations, weights_ending="_data")
    return named


def _is_in_two(graph: Graph) -> bool:
    return origin.is_known(graph) and "decoder_input_ids" in graph.inputs


def _is_decoder(graph: Graph) -> bool:
    return origin.is_known(graph) and f"{PAST}.0.key" in graph.inputs
