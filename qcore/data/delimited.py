"""The names and the rows of a .csv or .tsv file, as text."""

from __future__ import annotations

import csv
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from qcore.errors import InputError
from qcore.files import read_lines

#: The number of a row's line, and its cells.
Row = tuple[int, list[str]]


@dataclass(frozen=True, kw_only=True)
class CsvLayout:
    """A base for a reader of .csv and .tsv files, which gets these options from it."""

    #: What separates a table's cells: one character, or `tab`. By default a comma, or a tab in a .tsv file.
    delimiter: str | None = None
    #: Lines to pass over at the start of a table, such as a title.
    skip: int = 0
    #: Whether the first row names the columns. It must be given if that row holds a number.
    header: bool | None = None

    #: For errors: the reader's name, and what to do about rows that do not parse.
    name: ClassVar[str]
    layout_advice: ClassVar[str]

    def __post_init__(self) -> None:
        if self.delimiter not in (None, "tab") and len(self.delimiter or "") != 1:
            raise InputError(f'the delimiter must be one character or "tab", not "{self.delimiter}"')
        if self.skip < 0:
            raise InputError("the lines to skip cannot be fewer than 0")

    def table(self, file: Path) -> tuple[list[str], Iterator[Row]]:
        """The names of the columns, and each other row as its line's number and its cells. An empty file has none."""
        rows = self._rows(file)
        if (top := next(rows, None)) is None:
            return [], rows
        return self._names(file, *top), itertools.chain([top], rows) if self.header is False else rows

    def _rows(self, file: Path) -> Iterator[Row]:
        """The rows that are not blank, all of one length."""
        delimiter = self.delimiter or ("tab" if file.suffix.casefold() == ".tsv" else ",")
        lines = (line for number, line in read_lines(file, "table") if number > self.skip)
        table = csv.reader(lines, delimiter=delimiter.replace("tab", "\t"), skipinitialspace=True, strict=True)
        width = None
        try:
            for cells in table:
                if not any(cells := [cell.strip() for cell in cells]):
                    continue
                if len(cells) != (width := width or len(cells)):
                    raise csv.Error(f"it has {len(cells)} cells, and the first row has {width}")
                yield self.skip + table.line_num, cells
        except csv.Error as error:
            raise InputError(f'"{file}", line {self.skip + table.line_num}: {error}; {self.layout_advice}') from error

    def _names(self, file: Path, line: int, cells: list[str]) -> list[str]:
        """The names of the columns, from the first row."""
        place = f'"{file}", line {line}'
        if len(cells) == 1 and not self.delimiter and (found := re.search(r"[;|\t]", cells[0])):
            mark = found[0].replace("\t", "tab")
            raise InputError(
                f"{place}: it is one cell, with {found[0]!r} in it; give --reader '{self.name}:delimiter={mark}'"
            )
        if self.header is None and any(map(_is_number, cells)):
            raise InputError(
                f"{place}: the first row holds a number; give --reader {self.name}:header=no if it is a sample, "
                "header=yes if it names the columns, or skip=LINES if it is a title"
            )
        return [str(number) for number in range(1, len(cells) + 1)] if self.header is False else cells


def _is_number(cell: str) -> bool:
    """With either decimal mark."""
    try:
        float(cell.replace(",", "."))
    except ValueError:
        return False
    return True
