"""The names of a model's classes: where they are found, and which class a name means."""

from __future__ import annotations

import ast
import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from qcore.files import read_lines
from qcore.graph.graph import Graph
from qcore.graph.writing import properties

CLASSES_FILE = "classes.txt"
#: The keys of Ultralytics, transformers and timm.
_KEYS = ("names", "id2label", "label_names")
_WORDNET_ID = re.compile(r"n\d{8}\b")
#: As in "0 cat", "0: cat" and "0,cat".
_NUMBERED = re.compile(r"(\d+)[ :,.)]+")


def folded(name: str) -> str:
    """Equal for names that Windows or macOS take for the same: in another case, or with accents stored apart."""
    return unicodedata.normalize("NFC", name).casefold()


def classes_file(folder: Path) -> Path | None:
    return min((path for path in folder.iterdir() if folded(path.name) == CLASSES_FILE), default=None)


def listed_names(path: Path) -> list[str]:
    """The lines of a classes.txt."""
    return [line.strip() for _, line in read_lines(path, "list of classes") if line.strip()]


def model_names(graph: Graph) -> list[str]:
    """In the order of the classes; empty if the model does not say."""
    for table in _tables(graph):
        if isinstance(table, dict):
            by_number = {str(number): name for number, name in table.items()}
            table = [by_number.get(str(number)) for number in range(len(table))]
        if isinstance(table, list) and table and all(isinstance(name, str | int) for name in table):
            return list(map(str, table))
    return []


def _tables(graph: Graph) -> Iterator[Any]:
    """What the metadata and the config hold under the usual keys. They are another tool's, so any may be of no use."""
    for text in filter(None, map(properties(graph).get, _KEYS)):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            yield ast.literal_eval(text.strip())  # Ultralytics writes a dict as Python prints it
    with suppress(OSError, ValueError):
        config = json.loads(_config(graph))
        if isinstance(config, dict):
            yield from map(config.get, _KEYS)


def _config(graph: Graph) -> bytes:
    if "config.json" in graph.attachments:
        return bytes(graph.attachments["config.json"])
    return graph.sources[0].with_name("config.json").read_bytes() if graph.sources else b""


def classes_named(words: Iterable[str], names: Sequence[str]) -> dict[str, int]:
    """The class of each word that is the whole name of just one, or else one of the names of just one."""
    whole: dict[str, set[int]] = defaultdict(set)
    parts: dict[str, set[int]] = defaultdict(set)
    for number, name in enumerate(map(_plain, names)):
        whole[name].add(number)
        prefix = _NUMBERED.match(name)
        rest = name[prefix.end() :] if prefix and int(prefix[1]) in (number, number + 1) else name
        for part in [*_WORDNET_ID.findall(rest), *_WORDNET_ID.sub("", rest).split(",")]:
            parts[part.strip()].add(number)
    found = {}
    for word in words:
        plain = _plain(word)
        wordnet = _WORDNET_ID.match(plain)
        classes = whole.get(plain) or parts.get(plain) or (parts.get(wordnet[0]) if wordnet else None) or set()
        if len(classes) == 1:
            (found[word],) = classes
    return found


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", folded(name)).strip()
