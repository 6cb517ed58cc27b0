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
    """A language model for llama.cpp, with its tokenizer and chat template.

    Each tensor gets the type that `llama-quantize` gives it, so a file is no larger than that tool's. As there, rows
    that 256 does not divide get a wider type in place of a K or IQ type; the summary says so if most do. Routers, norms
    and the kernels of convolutions stay in float. Experts that were published in MXFP4 keep their values and that type,
    whatever `type` says.

    The file also has the model's stop tokens, the sampling settings of `generation_config.json`, and the licence,
    languages and tags from the header of its card. An embedding model pools as `modules.json` says: by the mean, the
    first or the last token. A `Dense` module is left out, and the summary says so.

    Several types share the samples that the narrowest would read, and the text that the model writes itself. `Q8_0` is
    only rounded. The files are named after the model, or a local one after its family and size. Where a recipe gives
    layers types of their own, as that of `search` does, the name ends in `-custom`.

    With `base`, each matrix is found in the checkpoint by its values, however the converter has split, fused, stacked,
    transposed, reordered or scaled it:

    - Of a base that is split into several files, name any. The new file is one.
    - Matrices that are no layers in transformers, such as those for drafting, Falcon's, or Llama 4's experts, are
      rounded without tuning, and a note names them.
    - A base that is quantized, of another model, or from before a fine-tune or an adapter is refused before any tuning.
    - A saved run remembers the base's path, and reads it again for each export.

    llama.cpp differs from transformers in these ways:

    - It has no normalizers but BERT's, and with SentencePiece puts a space after each chat marker or after none. So the
      tokens of your text, markers included, and of a short chat are compared, and the summary shows the first
      difference.
    - It drops the white space after markers only if the model's name has "Phi-3". So qcore puts that in the name if
      the model's tokenizer drops that space, and keeps it out otherwise.
    - A file names three stop tokens, beside those that llama.cpp knows by their text. A note names any others. An end
      token with no row in the embedding is refused.
    - It has no sliding window for Mistral, Qwen2 or Phi-3. A note says from which length on it computes something else.
    - It always scales the weights of Qwen3's chosen experts to a sum of 1. A model without `norm_topk_prob` gets a
      note.
    - It lacks some settings, such as YaRN's own betas, or Gemma 2 without soft-capping. Such a model is refused before
      any work. With a `base` it is written, and the verdict shows the harm.
    - It keeps scales and the attention cache in float16. A matrix outside that range stays in float32. If an activation
      overflows, the verdict is "failed" and names the tensor.
    """

    #: A type or a mix of types, as `llama-quantize` spells it: Q8_0, Q4_0, Q4_K_M, IQ3_XXS, IQ2_M, BF16 and so on.
    #: Several are joined by "+", and need a folder as the output.
    type: str = "Q4_K_M"
    #: A float GGUF file of the same checkpoint, whose keys and order of tensors are kept. Any family then works.
    base: str = ""

    #: The float file has half as many, and is mapped by a process of its own.
    most_timed_bytes = 8 << 30

    def __post_init__(self) -> None:
        if unknown := [name for name in self._mixes if name not in mixes.NAMES]:
            cure = 'join several with "+"' if "," in unknown[0] else f"it has {', '.join(mixes.NAMES)}"
            raise InputError(f'gguf has no type "{unknown[0]}"; {cure}')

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

    def file_name(self, graph: Graph, recipe: Recipe) -> str:
        """A recipe may overrule the type, and its file must not pass for that type's, or replace it."""
        mix = self._mix if recipe.quantizes or self._mix in mixes.FLOATS else "F16"
        custom = "-custom" if any(rule.weights.kind for rule in recipe.all_rules) else ""
        return f"{general.file_stem(Source(graph))}-{mix}{custom}.gguf"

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
            recipe="gguf-quick" if self._mix in mixes.FLOATS else "",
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
        if data is None and recipe.name == "gguf" and recipe.passes and not isinstance(model, qcore.Result):
            raise InputError('the recipe "gguf" tunes on text; give some with --data, or take --recipe gguf-quick')

    def _describe(self, source: Source) -> Description:
        description = self.target.describe(source)
        return description if self.target.base_for(source) else general.completed(description, source)

    def write(self, graph: Graph, config: QuantConfig, path: Path, registry: Registry) -> list[str]:
        source = Source(graph)
        description = self._describe(source)
        on_types = write_gguf(source, config, description, path, self._mix)
        chats = [f"{sentence}." for sentence in tokens.differences_in_chats(path, source.model.tokenizer)]
        notes = [*on_types, *description.notes, *caveats(source.model), *chats]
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
