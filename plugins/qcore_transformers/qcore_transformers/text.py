"""Text files as documents, and documents as tokens."""

from __future__ import annotations

import heapq
import json
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from qcore import InputError
from qcore.data import CSV, spread
from qcore.errors import first_line
from qcore.files import read_lines

T = TypeVar("T")
Chat = list[dict[str, Any]]
#: Plain text, a pair of texts, or the messages of a chat.
Document = str | tuple[str, str] | Chat
#: What gives the documents of a table.
RowReader = Callable[[Path], Iterable[Document]]

#: More than the tokens of any calibration. Of a longer text, stretches from all over are kept, up to this size.
_MOST_CHARACTERS, _STRETCH = 8_000_000, 32_000
#: What a document takes in memory besides its characters.
_OVERHEAD = 100
#: A line of JSON can only be parsed whole.
_LONGEST_RECORD = 32_000_000
#: A text repeats itself if it is this many times as long as its distinct lines.
_REPEATS = 10
#: A short text is cut into shorter windows, so that some are left to check on, but not into shorter ones than this.
_FEWEST_WINDOWS, _SHORTEST_WINDOW = 8, 16
FEWEST_TOKENS = _FEWEST_WINDOWS * _SHORTEST_WINDOW


def evenly(items: Sequence[T], count: int) -> list[T]:
    """At most `count` items, from all over."""
    return [items[index] for index in spread(len(items), count)]


def read_documents(files: Sequence[Path], *, by_line: bool, rows: RowReader | None = None) -> list[Document]:
    """Each .jsonl line and table row is a document, and each .txt file or, with `by_line`, each of its lines.

    The files are read to their end, so that a fault anywhere is found, but only a bounded part is kept.
    """
    is_long = sum(file.stat().st_size for file in files) > _MOST_CHARACTERS
    longest = _STRETCH if is_long or by_line else _MOST_CHARACTERS
    documents = (document for file in files for document in _documents(file, longest, by_line, rows))
    return _sample(document for document in documents if (document.strip() if isinstance(document, str) else document))


def _documents(file: Path, longest: int, by_line: bool, rows: RowReader | None) -> Iterator[Document]:
    if rows and CSV.fullmatch(file.name):
        yield from (part for row in rows(file) for part in _cut(row, longest))
    elif file.suffix.casefold() == ".jsonl":
        for number, line in read_lines(file, "text", _LONGEST_RECORD):
            if not line.isspace():
                yield from _cut(_parse(line, f'line {number} of "{file}"'), longest)
    elif by_line:
        yield from (line.strip() for _, line in read_lines(file, "text", longest))
    else:
        yield from _stretches((line for _, line in read_lines(file, "text", longest)), longest)


def _stretches(lines: Iterable[str], length: int) -> Iterator[str]:
    """Lines, joined until they are `length` characters long."""
    stretch, size = [], 0
    for line in lines:
        stretch.append(line)
        size += len(line)
        if size >= length:
            yield "".join(stretch)
            stretch, size = [], 0
    yield "".join(stretch)


def _cut(document: Document, longest: int) -> Iterator[Document]:
    """A long text in stretches. Of a long pair or chat, the start."""
    if isinstance(document, str):
        yield from (document[start : start + longest] for start in range(0, len(document), longest))
    elif isinstance(document, tuple):
        yield document[0][:longest], document[1][:longest]
    else:
        messages, room = [], longest
        for message in document:
            content = message.get("content")
            messages.append(message | {"content": content[:room]} if isinstance(content, str) else message)
            room -= len(str(message))
            if room <= 0:
                break
        yield messages


def _sample(documents: Iterable[Document]) -> list[Document]:
    """As many documents as fit the bound, in order. Each draws a seeded lot, and the highest lots stay."""
    chance = random.Random(0)
    kept: list[tuple[float, int, Document]] = []
    size, highest_dropped = 0, -1.0
    for position, document in enumerate(documents):
        if (lot := chance.random()) > highest_dropped:
            heapq.heappush(kept, (lot, position, document))
            size += len(str(document)) + _OVERHEAD
        while size > _MOST_CHARACTERS and len(kept) > 1:
            highest_dropped, _, dropped = heapq.heappop(kept)
            size -= len(str(dropped)) + _OVERHEAD
    return [document for _, _, document in sorted(kept, key=lambda item: item[1])]


def _parse(line: str, place: str) -> Document:
    if len(line) == _LONGEST_RECORD:
        raise InputError(f"{place} has over {_LONGEST_RECORD:,} characters; split it, or save the text as .txt")
    try:
        document = _document(json.loads(line), place)
        if "\\u" in line:  # only an escape can give a lone surrogate, which no tokenizer takes
            json.dumps(document, ensure_ascii=False).encode()
    except (json.JSONDecodeError, RecursionError) as error:
        reason = first_line(error).partition(":")[0]
        raise InputError(f"{place} is not valid JSON: {reason}; each line must be one whole record") from error
    except UnicodeEncodeError as error:
        raise InputError(
            f"{place} has half a character, the lone surrogate {error.object[error.start]!a}, "
            "as where an emoji was cut in two; remove it"
        ) from None
    return document


def _document(record: Any, place: str) -> Document:
    match record:
        case {"messages": [_, *_] as messages} | ([_, *_] as messages):
            if all(isinstance(message, dict) and "role" in message for message in messages):
                return list(messages)
        case {"text": str(text), "text_pair": str(second)}:
            return text, second
        case {"text_pair": second} if second is not None:
            raise InputError(f'{place} has a "text_pair", so that and its "text" must both be strings')
        case {"text": str(text)} | str(text):
            return text
        case {"text": other}:
            raise InputError(f'the "text" of {place} is {json.dumps(other):.40}, not a string; remove that line')
    keys = f"; it has {', '.join(map(json.dumps, record))}" if isinstance(record, dict) and record else ""
    raise InputError(f'{place} must have "text", or "messages" that each have a "role" and a "content"{keys}')


def repetition(documents: Sequence[Document]) -> str | None:
    """A warning, if the text is a few lines over and over."""
    lines = [line for document in documents for line in str(document).splitlines() if line.strip()]
    distinct = set(lines)
    if sum(map(len, lines)) < _REPEATS * sum(map(len, distinct)):
        return None
    return (
        f"the text repeats itself, with {len(distinct):,} distinct in {len(lines):,} lines, "
        "so ranges and figures say little about other text; give varied text"
    )


def as_text(tokenizer: Any, document: Document) -> str:
    if isinstance(document, str):
        return document
    if isinstance(document, tuple):
        return "\n".join(document)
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
        is_plain = not isinstance(document, list)
        tokens += tokenizer(as_text(tokenizer, document), add_special_tokens=is_plain, verbose=False)["input_ids"]
    return tokens


def windows(tokenizer: Any, tokens: list[int], length: int) -> list[list[int]]:
    """Windows of one length. Where the model begins a text with a token of its own, each window begins with it."""
    length = min(length, len(tokens) // _FEWEST_WINDOWS)
    start = [token for token in tokenizer("a")["input_ids"][:1] if token == tokenizer.bos_token_id]
    cuts = range(0, len(tokens) - length + 1, length)
    return [[*start, *tokens[cut + len(start) : cut + length]] for cut in cuts]
