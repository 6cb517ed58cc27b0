"""The backend `onnx-folder`: ONNX files beside the model's config and tokenizer, as optimum lays them out."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

import qcore
from qcore import Graph, InputError, QuantConfig, Registry
from qcore.onnx import Session, onnx_side_files
from qcore_transformers import attachments, origin
from qcore_transformers.capture import PAST
from qcore_transformers.cutting import decoder_of, encoder_of, first_step, restricted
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
        data = [file for model in models for file in onnx_side_files(graph, model)]
        genai = [path / GENAI_CONFIG] if _is_decoder(graph) else []
        return [*models, *data, *genai, *(path / name for name in origin.files(graph))]

    def write(self, graph: Graph, config: QuantConfig, path: Path, registry: Registry) -> list[str]:
        attachments.write(origin.files(graph), path)
        if _is_decoder(graph):
            write_genai_config(origin.model_of(graph, "the backend onnx-folder"), graph, path, _MODEL)
        files = {_ENCODER: encoder_of(graph), _DECODER: decoder_of(graph)} if _is_in_two(graph) else {_MODEL: graph}
        notes = []
        for name, part in files.items():
            notes += self._runtime(registry).write(part, restricted(config, part), path / name, registry)
        return list(dict.fromkeys(notes))

    def open(self, path: Path) -> Callable[[Mapping[str, Any]], object]:
        """A call of a file, to be timed."""
        if path.name in (_ENCODER, _DECODER):
            raise InputError("the model is in two files")
        return Session(path).run

    def verify(self, graph: Graph, quantized: Path, samples: Iterable[Mapping[str, Tensor]]) -> dict[str, Any]:
        names = (_ENCODER, _DECODER) if (quantized / _ENCODER).exists() else (_MODEL,)
        if missing := [name for name in names if not (quantized / name).is_file()]:
            raise InputError(f'"{quantized}" has no {missing[0]}; for a folder of another kind, give its --backend')
        sessions = [Session(quantized / name) for name in names]
        run = sessions[0].run if len(sessions) == 1 else partial(first_step, sessions[0], sessions[1])
        return {"runtime": "onnxruntime", "outputs": map(run, samples)}


def _is_in_two(graph: Graph) -> bool:
    return origin.is_known(graph) and "decoder_input_ids" in graph.inputs


def _is_decoder(graph: Graph) -> bool:
    return origin.is_known(graph) and f"{PAST}.0.key" in graph.inputs
