"""The backend `gguf`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import qcore
from qcore import Graph, InputError, QuantConfig, Recipe, Registry
from qcore.pipeline import WrittenFile
from qcore.quant import Format, Rule
from qcore_transformers import origin
from qcore_transformers.llama import mixes, running
from qcore_transformers.llama.families import Architecture
from qcore_transformers.llama.placement import USER, GgufTarget, spec_of
from qcore_transformers.llama.types import TYPES
from qcore_transformers.llama.vocabulary import Vocabulary
from qcore_transformers.llama.writer import first_wrong_tensor, write_gguf


@dataclass(frozen=True)
class Gguf:
    """A language model for llama.cpp, with its tokenizer and chat template."""

    #: A type or a mix of types, as `llama-quantize` spells it: Q8_0, Q4_0, IQ4_NL, Q4_K_M, Q2_K, F16 and so on.
    type: str = "Q4_K_M"

    #: The float file has half as many, and is mapped by a process of its own.
    most_timed_bytes = 8 << 30

    def __post_init__(self) -> None:
        if self._mix not in mixes.NAMES:
            raise InputError(f'gguf has no type "{self.type}"; it has {", ".join(mixes.NAMES)}')

    @property
    def _mix(self) -> str:
        return mixes.ALIASES.get(self.type.upper(), self.type.upper())

    @property
    def target(self) -> qcore.Target:
        return GgufTarget(
            "gguf",
            weights=spec_of(mixes.main_type(self._mix)),
            layers=frozenset(),
            integer_bias=False,
            formats=frozenset(TYPES),
            weight_only=True,
            fixed_graph=True,
            fallbacks={name: Rule(weights=Format(kind=kind), reason=name) for name, kind in reversed(TYPES.items())},
            mix=self._mix,
        )

    def validate(self, model: Any, data: Any, recipe: Recipe) -> None:
        pretrained = origin.model_of(model, USER)
        Architecture(pretrained)
        Vocabulary(pretrained)
        if data is None and recipe.name == "gguf" and not isinstance(model, qcore.Result):
            raise InputError('the recipe "gguf" tunes on text; give some with --data, or take --recipe gguf-quick')

    def write(self, graph: Graph, config: QuantConfig, path: Path, registry: Registry) -> list[str]:
        write_gguf(graph, config, path, self._mix)
        architecture = Architecture(origin.model_of(graph, USER))
        if architecture.context < architecture.config.max_position_embeddings:
            return [f"The context is {architecture.context} tokens, as llama.cpp lacks this model's sliding window."]
        return []

    def open(self, file: WrittenFile) -> qcore.Runner:
        return running.LlamaCpp(file)

    def open_float(self, file: WrittenFile, scratch: Path) -> qcore.Runner:
        write_gguf(file.graph, QuantConfig(), path := scratch / "float.gguf", "F16")
        return running.LlamaCpp(replace(file, path=path))

    def first_wrong_layer(self, job: qcore.Job, path: Path, feed: Mapping[str, Any]) -> str | None:
        return first_wrong_tensor(job.graph, job.config, path)
