"""Text files as documents, and documents as tokens."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

from qcore import InputError
from qcore.data import spread
from qcore.errors import first_line
from qcore.files import read_text

T = TypeVar("T")
#: Plain text, or the messages of a chat.
Document = str | list[dict[str, Any]]

#: More than the tokens of any calibration. A longer text is cut down to this many characters, in so many stretches.
_MOST_CHARACTERS, _STRETCHES = 8_000_000, 1000
#: A short text is cut into shorter windows, so that some are left to check on, but not into shorter ones than this.
_FEWEST_WINDOWS, _SHORTEST_WINDOW = 8, 16
FEWEST_TOKENS = _FEWEST_WINDOWS * _SHORTEST_WINDOW


def evenly(items: Sequence[T], count: int) -> list[T]:
    """At most `count` items, from all over."""
    return [items[index] for index in spread(len(items), count)]


def read_documents(files: Sequence[Path], *, by_line: bool) -> list[Document]:
    """Each line of a .jsonl file is a document, and each .txt file or, with `by_line`, each of its lines."""
    documents: list[Document] = []
    for file in files:
        text = read_text(file, "text")
        if "\0" in text:
            raise InputError(f'"{file}" holds binary data, not text')
        if file.suffix.casefold() == ".jsonl":
            lines = enumerate(text.split("\n"), 1)
            documents += [_parse(line, f'line {number} of "{file}"') for number, line in lines if line.strip()]
        else:
            documents += text.split("\n") if by_line else _stretches(text)
    documents = [document for document in documents if (document.strip() if isinstance(document, str) else document)]
    size = sum(len(str(document)) for document in documents)
    return evenly(documents, max(1, len(documents) * _MOST_CHARACTERS // max(size, 1)))


def _stretches(text: str) -> list[str]:
    if len(text) <= _MOST_CHARACTERS:
        return [text]
    length = _MOST_CHARACTERS // _STRETCHES
    return [text[start : start + length] for start in range(0, len(text), length)]


def _parse(line: str, place: str) -> Document:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise InputError(f"{place} is not valid JSON: {error.msg}") from error
    content = record.get("messages", record.get("text")) if isinstance(record, dict) else record
    is_chat = isinstance(content, list) and all(isinstance(item, dict) and "role" in item for item in content)
    if not (is_chat or isinstance(content, str)):
        keys = f"; it has {', '.join(map(json.dumps, record))}" if isinstance(record, dict) and record else ""
        raise InputError(f'{place} must have "text", or "messages" that each have a "role" and a "content"{keys}')
    document: Document = content  # type: ignore[assignment]
    return document


def as_text(tokenizer: Any, document: Document) -> str:
    if isinstance(document, str):
        return document
    if not tokenizer.chat_template:
        raise InputError('the data has "messages", but the model has no chat template; give each line a "text"')
    try:
        return str(tokenizer.apply_chat_template(document, tokenize=False))
    except Exception as error:  # a template can raise anything
        raise InputError(
            f"the model's chat template refuses the messages {document!r:.80}: {first_line(error)}"
        ) from error


def tokens_of(tokenizer: Any, documents: Sequence[Document]) -> list[int]:
    """All the documents in a row, each begun as the model expects. A chat's template has seen to that already."""
    tokens = []
    for document in documents:
        is_plain = isinstance(document, str)
        tokens += tokenizer(as_text(tokenizer, document), add_special_tokens=is_plain, verbose=False)["input_ids"]
    return tokens


def windows(tokenizer: Any, tokens: list[int], length: int) -> list[list[int]]:
    """Windows of one length. Where the model begins a text with a token of its own, each window begins with it."""
    length = min(length, len(tokens) // _FEWEST_WINDOWS)
    start = [token for token in tokenizer("a")["input_ids"][:1] if token == tokenizer.bos_token_id]
    cuts = range(0, len(tokens) - length + 1, length)
    return [[*start, *tokens[cut + len(start) : cut + length]] for cut in cuts]
