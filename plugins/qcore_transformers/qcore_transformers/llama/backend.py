"""The backend `gguf`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import qcore
from qcore import Graph, InputError, QuantConfig, Recipe, Registry
from qcore.errors import listing
from qcore.pipeline import Export, Variant, WrittenFile
from qcore.quant import Format, Rule
from qcore_transformers import attachments, origin
from qcore_transformers.card import model_card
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

    #: A type or a mix of types, as `llama-quantize` spells it: Q8_0, Q4_0, Q4_K_M, IQ3_XXS, IQ2_M, BF16 and so on.
    #: Several are joined by "+", and need a folder as the output.
    type: str = "Q4_K_M"
    #: A float GGUF file of the same checkpoint, whose keys and order of tensors are kept. Any family then works.
    base: str = ""

    #: The float file has half as many, and is mapped by a process of its own.
    most_timed_bytes = 8 << 30

    def __post_init__(self) -> None:
        if unknown := [name for name in self._mixes if name not in mixes.NAMES]:
            raise InputError(f'gguf has no type "{unknown[0]}"; it has {", ".join(mixes.NAMES)}')

    @property
    def _mixes(self) -> list[str]:
        names = (name.strip().upper() for name in self.type.split("+"))
        return list(dict.fromkeys(mixes.ALIASES.get(name, name) for name in names))

    @property
    def _mix(self) -> str:
        if len(self._mixes) > 1:
            raise InputError(f'only quantize makes several types at once; choose one of "{self.type}"')
        return self._mixes[0]

    @property
    def variants(self) -> list[Variant]:
        """The narrowest first. Tuning takes as long at 8 bits as at 4, where it has a hundred times as much to gain."""
        if len(self._mixes) == 1:
            return []
        base = f",base={self.base}" if self.base else ""
        ordered = sorted(self._mixes, key=lambda name: mixes.ORDER.index(mixes.main_type(name)), reverse=True)
        return [Variant(f"gguf:type={name}{base}", tuned=mixes.main_type(name) != "Q8_0") for name in ordered]

    def file_name(self, graph: Graph) -> str:
        return f"{general.file_stem(Source(graph))}-{self._mix}.gguf"

    def card(self, result: qcore.Result, exports: Sequence[Export], earlier: str) -> str:
        return model_card(result, exports, earlier, library="gguf")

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
        return description if self.target.base_for(source) else general.completed(description, source)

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
