"""What Ultralytics' exporter says of a model in its metadata, and the conventions that follow from that."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from qcore.graph.graph import Graph
from qcore.graph.writing import properties


@dataclass(frozen=True)
class Ultralytics:
    """The metadata of a model that Ultralytics exported."""

    #: Each value is text, as in an ONNX file, or plain data.
    metadata: Mapping[str, Any]

    @classmethod
    def of(cls, source: Graph | Mapping[str, Any]) -> Ultralytics | None:
        """None for any other model."""
        metadata = properties(source) if isinstance(source, Graph) else source
        return cls(metadata) if metadata.get("author") == "Ultralytics" else None

    def get(self, key: str, kind: type) -> Any:
        """A value that may be written as Python prints it. One that is absent, or of another kind, is empty."""
        value = self.metadata.get(key)
        try:
            value = ast.literal_eval(value.strip()) if isinstance(value, str) and kind is not str else value
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return kind()
        value = list(value) if isinstance(value, tuple) else value
        return value if isinstance(value, kind) else kind()

    @property
    def size(self) -> tuple[int, ...]:
        """The height and width that it was exported for, or nothing."""
        sides = self.get("imgsz", list)
        return tuple(sides) if len(sides) == 2 and all(isinstance(side, int) and side > 0 for side in sides) else ()

    @property
    def is_detr(self) -> bool:
        """Whether it is an RT-DETR."""
        return bool(self.get("head", str) == "RTDETRDecoder")

    @property
    def resize(self) -> Literal["crop", "stretch", "letterbox"]:
        """How Ultralytics brings a photo to the model's size."""
        if self.get("task", str) == "classify":
            return "crop"
        return "stretch" if self.is_detr else "letterbox"
