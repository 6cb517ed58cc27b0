"""Whether llama.cpp makes the tokens of a text that transformers makes, and where not."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from qcore import InputError
from qcore.data import TEXT, count_files
from qcore_transformers import text
from qcore_transformers.llama import programs

#: So much of the user's text is compared, from at most so many places.
_CHARACTERS, _DOCUMENTS = 200_000, 200
_CHAT = [{"role": "user", "content": "What is it?"}, {"role": "assistant", "content": "It is a river."}]
#: The tokens that are shown of a difference.
_SHOWN = 3


def differences_in_data(path: Path, tokenizer: Any, sources: Sequence[Path], samples: list[list[int]]) -> list[str]:
    """The files' own text is compared if there are any, as a normalizer's work cannot be told from the tokens."""
    if files := [file for file in sources if count_files(file, TEXT)]:
        documents = text.evenly(text.read_documents(files, by_line=False), _DOCUMENTS)
        texts = [text.as_text(tokenizer, document) for document in documents]
    else:
        texts = tokenizer.batch_decode(samples)
    joined = "\n".join(part[: _CHARACTERS // len(texts)] for part in texts)
    return _differences(path, tokenizer, joined, "your text")


def differences_in_chats(path: Path, tokenizer: Any) -> list[str]:
    """Nothing for a model without a template, or where llama.cpp is not at hand."""
    with suppress(InputError):
        return _differences(path, tokenizer, text.as_text(tokenizer, _CHAT), "a chat")
    return []


def _differences(path: Path, tokenizer: Any, content: str, what: str) -> list[str]:
    wanted = tokenizer(content, add_special_tokens=False, verbose=False)["input_ids"]
    found = programs.tokenize(path, content, markers=True, framed=False)
    if found == wanted:
        return []
    shared = min(len(found), len(wanted))
    first = next((index for index in range(shared) if found[index] != wanted[index]), shared)
    shown = slice(max(first - 1, 0), first + _SHOWN)
    theirs, ours = (tokenizer.convert_ids_to_tokens(tokens[shown]) for tokens in (found, wanted))
    return [
        f"llama.cpp splits {what} into different tokens than transformers, {len(found):,} for {len(wanted):,}: "
        f"first {theirs} for {ours}"
    ]
