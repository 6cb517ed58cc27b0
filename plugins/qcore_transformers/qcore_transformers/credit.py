"""Whose model it is, and under which licence: its name on the Hub, and the header of its own model card."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import ModelCard

from qcore_transformers import hub

_CARD = "README.md"


@dataclass(frozen=True)
class Credit:
    #: As `owner/name`. Empty for a local model, as the name of a folder may be private.
    repository: str = ""
    #: Those of "license", "license_name" and "license_link" that the card has.
    licence: dict[str, str] = field(default_factory=dict)
    languages: list[str] = field(default_factory=list)
    tags: list[str] = field(default_factory=list)
    pipeline_tag: str = ""

    @property
    def name(self) -> str:
        return self.repository.rpartition("/")[2]

    @property
    def address(self) -> str:
        return f"https://huggingface.co/{self.repository}"


def read_credit(model: str) -> Credit:
    """`model` is as `hub.full_name` gives it."""
    header = _header(hub.folder_of(model, [_CARD]) / _CARD)
    licence = {key: ", ".join(_words(header.get(key))) for key in ("license", "license_name", "license_link")}
    return Credit(
        repository="" if Path(model).is_absolute() else model.partition("@")[0],
        licence={key: value for key, value in licence.items() if value},
        languages=_words(header.get("language")),
        tags=_words(header.get("tags")),
        pipeline_tag="".join(_words(header.get("pipeline_tag"))[:1]),
    )


def _header(card: Path) -> dict[str, Any]:
    """A model works without its card, so one that cannot be read counts as none."""
    try:
        return dict(ModelCard(card.read_text(encoding="utf-8-sig"), ignore_metadata_errors=True).data.to_dict())
    except (OSError, ValueError, TypeError, yaml.YAMLError):
        return {}


def _words(value: Any) -> list[str]:
    return [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, str)]
