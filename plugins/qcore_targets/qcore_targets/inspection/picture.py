"""The turns of the chip and the CPU as an SVG picture: two lanes, read from the top."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any
from xml.etree import ElementTree

_WIDTH, _GAP, _ROW, _BOX, _TOP = 420, 60, 34, 24, 30
_COLOURS = {True: "#2563b8", False: "#c2410c"}
#: The characters that fit in a box.
_LONGEST_LABEL = 58


def draw(report: Mapping[str, Any]) -> str:
    """From what `Partitioning.to_dict` gives. Types may be anything, so they only ever become text."""
    turns = report["turns"]
    size = {"width": 2 * _WIDTH + _GAP, "height": _TOP + _ROW * len(turns)}
    root = ElementTree.Element("svg", xmlns="http://www.w3.org/2000/svg", style="font: 13px sans-serif")
    root.attrib |= {key: str(value) for key, value in size.items()}

    def add(tag: str, text: str | None = None, **attributes: object) -> None:
        ElementTree.SubElement(root, tag, {key: str(value) for key, value in attributes.items()}).text = text

    for on_chip, title in ((True, "On the chip"), (False, "On the CPU")):
        add("text", title, x=_left(on_chip), y=_TOP - 12, fill=_COLOURS[on_chip])
    for row, turn in enumerate(turns):
        left, top = _left(turn["on_chip"]), _TOP + row * _ROW
        if row:
            start, end = (_WIDTH + _GAP, _WIDTH) if turn["on_chip"] else (_WIDTH, _WIDTH + _GAP)
            add("line", x1=start, y1=top - _ROW + _BOX // 2, x2=end, y2=top + _BOX // 2, stroke="#8794a3")
        add("rect", x=left, y=top, width=_WIDTH, height=_BOX, rx=4, fill=_COLOURS[turn["on_chip"]])
        add("text", _label(turn["types"]), x=left + 8, y=top + _BOX - 7, fill="white")
    return ElementTree.tostring(root, encoding="unicode")


def _left(on_chip: bool) -> int:
    return 0 if on_chip else _WIDTH + _GAP


def _label(types: list[str]) -> str:
    label = ", ".join(f"{count} {kind}" for kind, count in Counter(types).most_common())
    label = "".join(filter(str.isprintable, label))  # XML has no control characters
    return label if len(label) <= _LONGEST_LABEL else f"{label[: _LONGEST_LABEL - 1]}…"
