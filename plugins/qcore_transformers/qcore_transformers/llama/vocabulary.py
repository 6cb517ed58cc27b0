"""A model's tokenizer as a GGUF file describes it."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

import gguf
from gguf import TokenType

from qcore import InputError
from qcore_transformers.pretrained import Pretrained

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORDS, _REST = r"[^\r\n\p{L}\p{N}]?", r" ?[^\s\p{L}\p{N}]+[\r\n%s]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = f"{_WORDS}{_UPPER}*{_LOWER}+", f"{_WORDS}{_UPPER}+{_LOWER}*"
#: llama.cpp has each way of splitting text into words built in, under a name. These are the steps of each.
_SPLITTERS = {
    ("bytes and words",): "gpt-2",
    ("digits", "bytes and words"): "smollm",
    (rf"{_CONTRACTIONS}|{_WORDS}\p{{L}}+|\p{{N}}{{1,3}}|{_REST % ''}", "bytes"): "llama-bpe",
    (rf"{_CONTRACTIONS}|{_WORDS}\p{{L}}+|\p{{N}}|{_REST % ''}", "bytes"): "qwen2",
    (rf"{'|'.join(_CASED_WORDS)}|\p{{N}}|{_REST % '/'}", "bytes"): "tekken",
    (rf"{f'{_CONTRACTIONS}?|'.join(_CASED_WORDS)}{_CONTRACTIONS}?|\p{{N}}{{1,3}}|{_REST % '/'}", "bytes"): "gpt-4o",
}
_BYTE = re.compile("<0x[0-9A-F]{2}>")
_SPACE = "▁"


class Vocabulary:
    """A byte-level BPE, or a SentencePiece BPE. Any other tokenizer is refused."""

    def __init__(self, model: Pretrained) -> None:
        self.model, self.tokenizer = model, model.tokenizer
        # Some classes of transformers put their own steps in the place of the file's, which the model was trained with.
        self.steps = model.read_json("tokenizer.json") or json.loads(self.tokenizer.backend_tokenizer.to_str())
        core = self.steps["model"]
        if "merges" not in core:
            raise InputError(f'gguf writes BPE tokenizers, and that of "{model}" is {core.get("type", "another kind")}')
        self.merges = [tuple(merge.split(" ") if isinstance(merge, str) else merge) for merge in core["merges"]]
        self.is_sentencepiece = bool(core.get("byte_fallback"))
        self.splitter = _SPLITTERS.get(tuple(map(_step_name, _flattened(self.steps["pre_tokenizer"]))))
        if not (self.is_sentencepiece or self.splitter):
            raise InputError(
                f'the tokenizer of "{model}" splits text in a way that gguf has no name for; '
                f"it knows {', '.join(_SPLITTERS.values())} and SentencePiece"
            )

    def describe(self, file: gguf.GGUFWriter) -> None:
        tokens, types = zip(*self._tokens(), strict=True)
        file.add_tokenizer_model("llama" if self.is_sentencepiece else "gpt2")
        file.add_token_list(tokens)
        file.add_token_types(types)
        if self.is_sentencepiece:
            file.add_token_scores(self._scores(tokens))
            file.add_add_space_prefix(self.tokenizer.tokenize("a")[0].startswith(_SPACE))
        else:
            file.add_tokenizer_pre(str(self.splitter))
            file.add_token_merges([" ".join(merge) for merge in self.merges])
        self._describe_special_tokens(file)
        if templates := self.tokenizer.chat_template:
            named = isinstance(templates, dict)
            file.add_chat_template([{"name": k, "template": v} for k, v in templates.items()] if named else templates)

    def _tokens(self) -> Iterator[tuple[str, TokenType]]:
        """One for each row of the embedding, which may have been padded."""
        texts = {index: text for text, index in self.tokenizer.get_vocab().items()}
        added = self.tokenizer.added_tokens_decoder
        for index in range(self.model.config.vocab_size):
            if index not in texts:
                yield f"[PAD{index}]", TokenType.UNUSED
            elif self.is_sentencepiece and index == self.tokenizer.unk_token_id:
                yield texts[index], TokenType.UNKNOWN
            elif self.is_sentencepiece and _BYTE.fullmatch(texts[index]):
                yield texts[index], TokenType.BYTE
            elif index in added and added[index].special:
                yield texts[index], TokenType.CONTROL
            elif index in added:  # llama.cpp looks for these in the text as it is given
                yield texts[index].replace(_SPACE, " "), TokenType.USER_DEFINED
            else:
                yield texts[index], TokenType.NORMAL

    def _scores(self, tokens: tuple[str, ...]) -> list[float]:
        """SentencePiece makes the piece of the highest score first, which is the order of the merges."""
        ranks: dict[str, int] = {}
        for rank, merge in enumerate(self.merges):
            ranks.setdefault("".join(merge), rank)
        return [-float(ranks.get(token, len(self.merges))) for token in tokens]

    def _describe_special_tokens(self, file: gguf.GGUFWriter) -> None:
        tokenizer, plain = self.tokenizer, self.tokenizer("a")["input_ids"]
        if tokenizer.bos_token_id is not None:
            file.add_bos_token_id(tokenizer.bos_token_id)
        if tokenizer.eos_token_id is not None:
            file.add_eos_token_id(tokenizer.eos_token_id)
        if self.is_sentencepiece and tokenizer.unk_token_id is not None:
            file.add_unk_token_id(tokenizer.unk_token_id)
        if ends := [token for token in self.model.end_tokens if token != tokenizer.eos_token_id]:
            file.add_eot_token_id(ends[-1])
        file.add_add_bos_token(plain[0] == tokenizer.bos_token_id)
        if plain[-1] == tokenizer.eos_token_id:
            file.add_add_eos_token(True)


def _flattened(step: dict[str, Any] | None) -> list[dict[str, Any]]:
    return [] if step is None else step.get("pretokenizers", [step])


def _step_name(step: dict[str, Any]) -> str:
    if step["type"] == "ByteLevel" and not step.get("add_prefix_space"):
        return "bytes and words" if step.get("use_regex", True) else "bytes"
    if step["type"] == "Digits" and step["individual_digits"]:
        return "digits"
    return str(step.get("pattern", {}).get("Regex"))
