"""Whose model it is, and under which licence: its name on the Hub, and the header of its own model card."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from qcore import InputError
from qcore.files import read_text
from qcore_transformers import hub
from qcore_transformers.llama.container import key, read_file

_CARD = "README.md"
_HEADER = re.compile(r"\s*---\s*?\n(.*?)^---", re.DOTALL | re.MULTILINE)
_LICENCE = ("license", "license_name", "license_link")
#: A tag that may hold a path. peft makes one of the folder that an adapter's base was loaded from.
_PLACE = re.compile(r"^base_model:|[/\\]")


@dataclass(frozen=True)
class Credit:
    #: As `owner/name`. Empty for a local model, as the name of a folder may be private.
    repository: str = ""
    #: Those of "license", "license_name" and "license_link" that the card has.
    licence: dict[str, str] = field(default_factory=dict)
    languages: list[str] = field(default_factory=list)
    tags: list[str] = field(default_factory=list)
    pipeline_tag: str = ""
    #: The repository's commit that was read.
    commit: str = ""

    @property
    def name(self) -> str:
        return self.repository.rpartition("/")[2]

    @property
    def address(self) -> str:
        return f"https://huggingface.co/{self.repository}"


def read_credit(model: str) -> Credit:
    """`model` is as `hub.full_name` gives it."""
    repository, _, commit = ("", "", "") if Path(model).is_absolute() else model.partition("@")
    is_file = not repository and Path(model).is_file()
    header = _keys(Path(model)) if is_file else _header(hub.folder_of(model, [_CARD]) / _CARD)
    licence = {name: ", ".join(_words(header.get(name))) for name in _LICENCE}
    licence["license_link"] = _public_link(licence["license_link"], repository)
    return Credit(
        repository=repository,
        licence={name: value for name, value in licence.items() if value},
        languages=_words(header.get("language")),
        tags=[tag for tag in _words(header.get("tags")) if not _PLACE.search(tag)],
        pipeline_tag="".join(_words(header.get("pipeline_tag"))[:1]),
        commit=commit if re.fullmatch("[0-9a-f]{40}", commit) else "",
    )


def _header(card: Path) -> dict[str, Any]:
    """A model works without its card, so one that cannot be read counts as none."""
    with suppress(OSError, yaml.YAMLError):
        if found := _HEADER.match(_text_of(card)):
            header = yaml.load(found[1], yaml.BaseLoader)  # all is text, or Norwegian's "no" would be False
            return header if isinstance(header, dict) else {}
    return {}


def _text_of(card: Path) -> str:
    """An old encoding seldom touches the header."""
    try:
        return read_text(card, "model card")
    except InputError:
        return card.read_text(encoding="utf-8-sig", errors="replace")


def _keys(file: Path) -> dict[str, Any]:
    """A GGUF file has no card, but may name its licence."""
    keys, _ = read_file(file)
    return {name: key(keys, f"general.{name.replace('_', '.')}") for name in _LICENCE}


def _public_link(link: str, repository: str) -> str:
    """A card may link to a file beside it, which only the Hub can serve."""
    if re.match("https?://", link):
        return link
    return (
        f"https://huggingface.co/{repository}/blob/main/{link}" if repository and re.fullmatch(r"[\w.-]+", link) else ""
    )


def _words(value: Any) -> list[str]:
    items = value if isinstance(value, list) else [value]
    return [item for item in items if isinstance(item, str) and item not in ("", "null", "~")]
