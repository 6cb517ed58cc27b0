"""The backend `gguf`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import qcore
from qcore import Graph, InputError, QuantConfig, Recipe, Registry
from qcore.errors import listing
from qcore.pipeline import WrittenFile
from qcore.quant import Format, Rule
from qcore_transformers import attachments, origin
from qcore_transformers.gguf_model import FILE_SETTING
from qcore_transformers.llama import general, mixes, running, tokens
from qcore_transformers.llama.architecture import Architecture, caveats
from qcore_transformers.llama.base import check_base
from qcore_transformers.llama.container import shards_of
from qcore_transformers.llama.description import Description
from qcore_transformers.llama.placement import GgufTarget, spec_of
from qcore_transformers.llama.source import USER, Source
from qcore_transformers.llama.speeds import GgufCosts
from qcore_transformers.llama.types import TYPES
from qcore_transformers.llama.vocabulary import Vocabulary
from qcore_transformers.llama.writer import first_wrong_tensor, untuned, write_gguf


@dataclass(frozen=True)
class Gguf:
    """A language model for llama.cpp, with its tokenizer and chat template."""

    #: A type or a mix of types, as `llama-quantize` spells it: Q8_0, Q4_0, IQ4_NL, Q4_K_M, Q2_K, F16 and so on.
    type: str = "Q4_K_M"
    #: A float GGUF file of the same checkpoint, whose keys and order of tensors are kept. Any family then works.
    base: str = ""

    #: The float file has half as many, and is mapped by a process of its own.
    most_timed_bytes = 8 << 30

    def __post_init__(self) -> None:
        if self._mix not in mixes.NAMES:
            raise InputError(f'gguf has no type "{self.type}"; it has {", ".join(mixes.NAMES)}')

    @property
    def _mix(self) -> str:
        return mixes.ALIASES.get(self.type.upper(), self.type.upper())

    @property
    def _base(self) -> Path | None:
        return Path(self.base).expanduser() if self.base else None

    @property
    def target(self) -> GgufTarget:
        return GgufTarget(
            "gguf",
            weights=spec_of(mixes.main_type(self._mix)),
            layers=frozenset(),
            integer_bias=False,
            formats=frozenset(TYPES),
            weight_only=True,
            fixed_graph=True,
            fallbacks={name: Rule(weights=Format(kind=kind), reason=name) for name, kind in reversed(TYPES.items())},
            costs=GgufCosts(),
            mix=self._mix,
            base=self._base,
        )

    @property
    def inputs(self) -> list[Path]:
        return shards_of(self._base) if self._base else []

    def validate(self, model: Any, data: Any, recipe: Recipe) -> None:
        pretrained = origin.model_of(model, USER)
        if not recipe.quantizes:  # there is no work to spare, and `verify` reads files of any family
            return
        if self._base:
            check_base(self._base, pretrained)
        elif FILE_SETTING not in pretrained.settings:
            Architecture(pretrained)
            Vocabulary(pretrained)
            general.pooling(pretrained)
        if data is None and recipe.name == "gguf" and not isinstance(model, qcore.Result):
            raise InputError('the recipe "gguf" tunes on text; give some with --data, or take --recipe gguf-quick')

    def _describe(self, source: Source) -> Description:
        description = self.target.describe(source)
        return description if self.target.base_for(source) else general.completed(description, source.model)

    def write(self, graph: Graph, config: QuantConfig, path: Path, registry: Registry) -> list[str]:
        source = Source(graph)
        description = self._describe(source)
        write_gguf(source, config, description, path, self._mix)
        chats = [f"{sentence}." for sentence in tokens.differences_in_chats(path, source.model.tokenizer)]
        notes = [*description.notes, *caveats(source.model), *chats]
        if config.quantizers() and (rounded := untuned(source, description)):
            notes.append(f"These are no layers in transformers, so they are only rounded: {listing(rounded, 3)}.")
        return notes

    def left_out(self, graph: Graph) -> list[str]:
        """A key stands for the module that pools."""
        pooling = attachments.modules([f"{general.pooling_folder(origin.model_of(graph, USER))}/config.json"])
        return [part for part in graph.left_out if part not in pooling]

    def open(self, file: WrittenFile) -> qcore.Runner:
        return running.LlamaCpp(file, self.target.describe)

    def open_float(self, file: WrittenFile, scratch: Path) -> qcore.Runner:
        source = Source(file.graph)
        write_gguf(source, QuantConfig(), self._describe(source), path := scratch / "float.gguf", "F16")
        return self.open(replace(file, path=path))

    def first_wrong_layer(self, job: qcore.Job, path: Path, feed: Mapping[str, Any]) -> str | None:
        source = Source(job.graph)
        return first_wrong_tensor(source, job.config, self.target.describe(source), path)
