"""A model's tokenizer as a GGUF file describes it."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

import gguf
from gguf import TokenType

from qcore import InputError
from qcore.errors import listing
from qcore_transformers.llama.architecture import needs_converter
from qcore_transformers.pretrained import Pretrained

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORDS, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_REST = r" ?[^\s\p{L}\p{N}]+[\r\n%s]*|" + _SPACES
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = f"{_WORDS}{_UPPER}*{_LOWER}+", f"{_WORDS}{_UPPER}+{_LOWER}*"
#: llama.cpp has each way of splitting text into words built in, under a name. These are the steps of each.
_SPLITTERS = {
    ("bytes and words",): "gpt-2",
    ("digits", "bytes and words"): "smollm",
    (rf"{_CONTRACTIONS}|{_WORDS}\p{{L}}+|\p{{N}}{{1,3}}|{_REST % ''}", "bytes"): "llama-bpe",
    (rf"{_CONTRACTIONS}|{_WORDS}\p{{L}}+|\p{{N}}|{_REST % ''}", "bytes"): "qwen2",
    (
        rf"{_CONTRACTIONS}|{_WORDS}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}",
        "bytes",
    ): "qwen35",
    (rf"{'|'.join(_CASED_WORDS)}|\p{{N}}|{_REST % '/'}", "bytes"): "tekken",
    (rf"{f'{_CONTRACTIONS}?|'.join(_CASED_WORDS)}{_CONTRACTIONS}?|\p{{N}}{{1,3}}|{_REST % '/'}", "bytes"): "gpt-4o",
}
_BYTE = re.compile("<0x[0-9A-F]{2}>")
_SPACE = "▁"
#: Added tokens that are markers, and are not shown, though a tokenizer may not call them special.
_MARKER = re.compile(r"<\|.*\|>|<\uff5c.*\uff5c>|<unused.*>|<pad>|<mask>")
#: Gemma 4's markers that llama.cpp must show, as its parser of chats looks for them.
_SHOWN = re.compile(r'<\|(channel|tool_call|tool_response|"\|)>|<(channel|tool_call|tool_response)\|>')
#: llama.cpp stops at tokens with these texts, whatever a file's keys say.
_KNOWN_ENDS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>"),
    *("<|return|>", "<|call|>"),
)
#: Where llama.cpp drops the white space after markers, it needs these, and spares all but the last.
_OF_PHI3 = ("<unk>", "<s>", "<|endoftext|>", "</s>")


def _flattened(step: dict[str, Any] | None) -> list[dict[str, Any]]:
    """The steps of a normalizer or a pre-tokenizer, which may be a sequence."""
    return [] if step is None else step.get("pretokenizers", step.get("normalizers", [step]))


class Vocabulary:
    """A byte-level BPE, a SentencePiece BPE, or BERT's WordPiece. Any other tokenizer is refused."""

    def __init__(self, model: Pretrained) -> None:
        self.model, self.tokenizer = model, model.tokenizer
        # Some classes of transformers put their own steps in the place of the file's, which the model was trained with.
        self._steps = model.read_json("tokenizer.json") or json.loads(self.tokenizer.backend_tokenizer.to_str())
        self._rows = model.config.get_text_config().vocab_size
        self._ids: dict[str, int] = self.tokenizer.get_vocab()
        core = self._steps["model"]
        self.merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in core.get("merges", ())]
        self._splitter = _SPLITTERS.get(tuple(map(_step_name, _flattened(self._steps["pre_tokenizer"]))))
        if self._splitter == "llama-bpe" and not core.get("ignore_merges"):
            self._splitter = "dbrx"  # the same words, each of which is merged even if it is a token
        #: As llama.cpp calls it.
        self.kind = self._kind(core)
        if (self.tokenizer.eos_token_id or 0) >= self._rows:
            raise InputError(
                f'the end token of "{model}", "{self.tokenizer.eos_token}", has no row among the {self._rows:,} of its '
                "embedding, so the model can never stop; resize the embedding and train it, or name another end token"
            )

    def _kind(self, core: dict[str, Any]) -> str:
        if core.get("continuing_subword_prefix") == "##" and "merges" not in core:
            return "bert"
        if "merges" not in core:
            cause = (
                f'gguf writes BPE and WordPiece tokenizers, and that of "{self.model}" is {core.get("type", "neither")}'
            )
            raise needs_converter(self.model, cause)
        if core.get("byte_fallback"):
            is_gemma4 = self.model.config.model_type.startswith("gemma4") and not self._adds_space
            return "gemma4" if is_gemma4 else "llama"
        if not self._splitter:
            cause = f'the tokenizer of "{self.model}" splits text in a way that gguf has no name for'
            raise needs_converter(self.model, cause)
        return "gpt2"

    @property
    def _adds_space(self) -> bool:
        return bool(self.tokenizer.tokenize("a")[0].startswith(_SPACE))

    @property
    def strips_as_phi3(self) -> bool:
        """Whether most markers swallow the white space after them, and llama.cpp can be made to do the same."""
        added = self.tokenizer.added_tokens_decoder.values()
        strips = [token.rstrip for token in added if token.content not in _OF_PHI3]
        return 2 * sum(strips) > len(strips) and all(self._ids.get(text, self._rows) < self._rows for text in _OF_PHI3)

    def describe(self, file: gguf.GGUFWriter) -> None:
        tokens, types = zip(*self._tokens(), strict=True)
        file.add_tokenizer_model(self.kind)
        file.add_tokenizer_pre(self._splitter if self.kind == "gpt2" and self._splitter else "default")
        file.add_token_list(tokens)
        file.add_token_types(types)
        if self.kind in ("llama", "gemma4"):
            file.add_token_scores(self._scores(tokens))
        if self.kind != "bert":
            file.add_add_space_prefix(self._adds_space)
        if self.kind in ("gpt2", "gemma4"):
            file.add_token_merges([" ".join(merge) for merge in self.merges])
        for step in _flattened(self._steps["normalizer"]):
            if step["type"] == "BertNormalizer":
                file.add_bool("tokenizer.ggml.normalizer.lowercase", step["lowercase"])
                if step["strip_accents"] is not None:
                    file.add_bool("tokenizer.ggml.normalizer.strip_accents", step["strip_accents"])
        self._describe_special_tokens(file)
        if templates := self.tokenizer.chat_template or self.model.read_json("chat_template.json").get("chat_template"):
            named = isinstance(templates, dict)
            file.add_chat_template([{"name": k, "template": v} for k, v in templates.items()] if named else templates)

    def _tokens(self) -> Iterator[tuple[str, TokenType]]:
        """One for each row of the embedding, which may have been padded."""
        texts = {index: text for text, index in self._ids.items()}
        added, unknown = self.tokenizer.added_tokens_decoder, self.tokenizer.unk_token_id
        has_pieces = self.kind in ("llama", "gemma4")
        for index in range(self._rows):
            if (text := texts.get(index)) is None:
                yield f"[PAD{index}]", TokenType.UNUSED
            elif has_pieces and index == unknown:
                yield text, TokenType.UNKNOWN
            elif has_pieces and _BYTE.fullmatch(text):
                yield text, TokenType.BYTE
            elif self.kind == "gemma4" and _SHOWN.fullmatch(text):
                yield text, TokenType.USER_DEFINED
            elif index in added and (added[index].special or _MARKER.fullmatch(text)):
                yield text, TokenType.CONTROL
            elif index in added:  # llama.cpp looks for these in the text as it is given
                yield text.replace(_SPACE, " ") if has_pieces else text, TokenType.USER_DEFINED
            elif self.kind == "bert":  # llama.cpp marks the start of a word, and not what follows it
                yield text.removeprefix("##") if text.startswith("##") else _SPACE + text, TokenType.NORMAL
            else:
                yield text, TokenType.NORMAL

    def _scores(self, tokens: tuple[str, ...]) -> list[float]:
        """SentencePiece makes the piece of the highest score first, which is the order of the merges."""
        ranks: dict[str, int] = {}
        for rank, merge in enumerate(self.merges):
            ranks.setdefault("".join(merge), rank)
        return [-float(ranks.get(token, len(self.merges))) for token in tokens]

    def _describe_special_tokens(self, file: gguf.GGUFWriter) -> None:
        tokenizer, config = self.tokenizer, self.model.config.get_text_config()
        plain, bare = tokenizer("a")["input_ids"], tokenizer("a", add_special_tokens=False)["input_ids"]
        first = plain[0] if plain[0] != bare[0] else None
        last = plain[-1] if plain[-1] != bare[-1] else None
        # llama.cpp puts no other tokens around a text than those that it knows as the start and the end.
        candidates = {
            "bos": [first, tokenizer.bos_token_id, getattr(config, "bos_token_id", None)],
            "eos": [last, tokenizer.eos_token_id, *self.model.end_tokens],
            "unk": [tokenizer.unk_token_id],
            "sep": [tokenizer.sep_token_id],
            "pad": [tokenizer.pad_token_id, getattr(config, "pad_token_id", None)],
            "mask": [tokenizer.mask_token_id],
        }
        for name, tokens in candidates.items():
            if valid := [token for token in tokens if token is not None and 0 <= token < self._rows]:
                getattr(file, f"add_{name}_token_id")(valid[0])
        for add, token in zip((file.add_eom_token_id, file.add_eot_token_id), self._further_ends(), strict=False):
            add(token)
        file.add_add_bos_token(first is not None)
        file.add_add_eos_token(last is not None)
        if self.kind == "bert":  # the end token is the separator
            file.add_add_sep_token(False)

    def _further_ends(self) -> list[int]:
        """The tokens at which the model stops, and llama.cpp only if it is told."""
        known = {self.tokenizer.eos_token_id, *map(self._ids.get, _KNOWN_ENDS)}
        return [token for token in dict.fromkeys(self.model.end_tokens) if token not in known]

    def notes(self) -> list[str]:
        if lost := [f'"{text}"' for text in self.tokenizer.convert_ids_to_tokens(self._further_ends()[2:])]:
            return [f"A GGUF file names three stop tokens at most, so llama.cpp may not stop at {listing(lost)}."]
        return []


def _step_name(step: dict[str, Any]) -> str:
    if step["type"] == "ByteLevel" and not step.get("add_prefix_space"):
        return "bytes and words" if step.get("use_regex", True) else "bytes"
    if step["type"] == "Digits" and step["individual_digits"]:
        return "digits"
    return str(step.get("pattern", {}).get("Regex"))
