"""Samples from the rows of CSV and Parquet files, a few hundred rows at a time."""

from __future__ import annotations

import csv
import itertools
import math
import os
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np

from qcore.damage import reading, require
from qcore.data.arrays import in_memory
from qcore.data.blocks import Origin
from qcore.data.conversion import is_text
from qcore.data.intake import Intake
from qcore.data.naming import Key
from qcore.errors import InputError, listing, suggest
from qcore.execute.reading import ReadRequest
from qcore.execute.samples import Samples
from qcore.folders import CSV, PARQUET
from qcore.graph.operation import ValueType

_ROWS = 256
_DIALECT = "if need be, describe the file, as in --reader 'csv:delimiter=;,decimal=,,skip=1,header=yes'"
#: A number whose point may as well group thousands, where cells are separated as in locales with a decimal comma.
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}\.\d{3}")
#: Without these, pyarrow loads a whole row group, which may be the whole file.
_STREAMING = {"buffer_size": 1 << 20, "pre_buffer": False}
#: The number of a row's line, and its cells.
Row = tuple[int, list[str]]
#: The columns that make up each input.
Choice = dict[str, list[str]]


@dataclass(frozen=True)
class _TableReader:
    #: The columns that make up a model's one input, in its order. By default all, unless one has the input's name.
    columns: tuple[str, ...] = ()
    #: Columns to leave out, such as a label.
    drop: tuple[str, ...] = ()

    name: ClassVar[str]
    #: What to do about a file with too few columns.
    too_few: ClassVar[str] = "it needs one for each value"

    def _choose(self, intake: Intake, file: Path, names: Sequence[str], lists: Collection[str] = ()) -> Choice:
        """Match the columns to the inputs. Those in `lists` have several values in a cell."""
        for name in (*self.columns, *self.drop):
            if name not in names:
                raise InputError(f'"{file}" has no column "{name}"{suggest(name, names)}')
        kept = [name for name in self.columns or names if name and name not in self.drop]
        (first, kind), *others = intake.inputs.items()
        if others or (first in kept and (first in lists or _width(kind) == 1)):
            if lacking := next((name for name in intake.inputs if name not in kept), None):
                raise InputError(f'"{file}" has no column for the input "{lacking}"{suggest(lacking, kept)}')
            choice = {name: [name] for name in intake.inputs}
        elif vectors := [name for name in kept if name in lists]:
            choice = {first: kept if self.columns else vectors}
        elif kept and _width(kind) in (None, len(kept)):
            choice = {first: kept}
        else:
            found = f"{len(kept)} column{'s' * (len(kept) != 1)} ({listing(kept, 12)})"
            too_many = len(kept) > (_width(kind) or 0)
            advice = f"leave some out, as in --reader {self.name}:drop={kept[-1]}" if too_many else self.too_few
            raise InputError(f'input "{first}" takes {kind}, but "{file}" has {found}; {advice}')
        used, counts = dict.fromkeys(itertools.chain(*choice.values())), Counter(names)
        if repeated := next((name for name in used if counts[name] > 1), None):
            raise InputError(f'"{file}" has two columns called "{repeated}"')
        unused = [name or "one without a name" for name in names if name not in used]
        intake.notes.append(f"columns: {listing(used)}" + (f"; ignored {listing(unused)}" if unused else ""))
        return choice


@dataclass(frozen=True)
class CsvReader(_TableReader):
    """A .csv or .tsv file, or a folder of them, with a sample in each row.

    An input takes the column of its name. Failing that, a model's only input takes all columns in order, or those in
    `columns`. Describe an unusual file as in `--reader csv:decimal=,,skip=1,encoding=cp1252`.
    """

    #: What separates cells: one character, or `tab`. By default the first row's tabs, semicolons or commas.
    delimiter: str | None = None
    #: The decimal mark. By default a point.
    decimal: Literal[".", ","] | None = None
    #: As Python names it, such as `utf-16` or `cp1252`.
    encoding: str = "utf-8-sig"
    #: Lines to pass over at the start, such as a title.
    skip: int = 0
    #: Whether the first row names the columns. By default it does, unless it holds numbers other than 0, 1, 2 and on.
    header: bool | None = None

    name = "csv"
    too_few = _DIALECT

    def __post_init__(self) -> None:
        if self.delimiter not in (None, "tab") and len(self.delimiter or "") != 1:
            raise InputError(f'the delimiter must be one character or "tab", not "{self.delimiter}"')
        if self.skip < 0:
            raise InputError("the lines to skip cannot be fewer than 0")
        try:
            "".encode(self.encoding)
        except LookupError:
            raise InputError(f'there is no encoding "{self.encoding}"') from None

    def read(self, source: str | os.PathLike[str], request: ReadRequest) -> Samples:
        intake, order = Intake(request), _ColumnOrder()
        for file in intake.files(source, CSV):
            rows = self._rows(file)
            if (top := next(rows, None)) is None:
                continue
            names = top[1]
            if not (self._is_header(names) if self.header is None else self.header):
                names, rows = [str(number) for number in range(1, len(names) + 1)], itertools.chain([top], rows)
                intake.notes.append("the first row was read as a sample, and the columns are numbered from 1")
            choice = order.keep(file, self._choose(intake, file, names))
            first, totals = 0, _Totals()
            while chunk := list(itertools.islice(rows, _ROWS)):
                values = {name: self._values(file, chunk, names, choice[name], intake.inputs[name]) for name in choice}
                _add(intake, values, Origin(str(file), first))
                totals.add(values)
                first += len(chunk)
            if first > 2 and totals.are_last_row():
                intake.notes.append(f'the last row of "{file}" is the sum of the others; remove it if it is no sample')
        return intake.samples(f'"{source}" has no samples')

    def _rows(self, file: Path) -> Iterator[Row]:
        """The rows that are not blank, all of one length."""
        with reading(file, "a CSV file"), file.open(encoding=self.encoding, newline="") as stream:
            lines, ahead = itertools.tee(itertools.islice(stream, self.skip, None))
            width = None
            try:
                delimiter = self._delimiter(file, next(filter(str.strip, ahead), ""))
                del ahead  # or it would keep every line
                table = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
                for cells in table:
                    if not any(cells := [cell.strip() for cell in cells]):
                        continue
                    if len(cells) != (width := width or len(cells)):
                        raise csv.Error(f"it has {len(cells)} cells, and the first row has {width}")
                    if (
                        delimiter == ";"
                        and not self.decimal
                        and (cell := next(filter(_AMBIGUOUS.fullmatch, cells), ""))
                    ):
                        raise csv.Error(f'the point in "{cell}" may group thousands, unless decimal=. is given')
                    yield self.skip + table.line_num, cells
            except csv.Error as error:
                raise InputError(f'"{file}", line {self.skip + table.line_num}: {error}; {_DIALECT}') from error
            except UnicodeError as error:
                advice = "save it as UTF-8, or name its encoding, as in --reader csv:encoding=utf-16"
                raise InputError(f'"{file}" is not in {self.encoding.removesuffix("-sig")}; {advice}') from error

    def _delimiter(self, file: Path, first_line: str) -> str:
        if self.delimiter:
            return self.delimiter.replace("tab", "\t")
        unquoted = "".join(first_line.strip().split('"')[::2])
        if file.suffix.casefold() == ".tsv" or re.search(r"[^,;]\t", unquoted):
            return "\t"
        return ";" if ";" in unquoted else ","

    def _is_header(self, cells: list[str]) -> bool:
        """pandas names columns 0, 1, 2 and so on, and gives its index no name."""
        named = cells[1:] if cells[0] == "" else cells
        is_count = len(cells) > 1 and named == [str(number) for number in range(len(named))]
        return is_count or not any(self._number(cell) is not None for cell in cells)

    def _values(self, file: Path, rows: list[Row], names: list[str], columns: list[str], kind: ValueType) -> Any:
        places = {name: place for place, name in enumerate(names)}
        if is_text(kind):
            return np.array([[cells[places[column]] for column in columns] for _, cells in rows])
        values = []
        for (line, cells), column in itertools.product(rows, columns):
            if (number := self._number(cell := cells[places[column]])) is None:
                found = f'"{cell[:40]}" is no number; {_DIALECT}' if cell else "it is empty; fill it, or remove the row"
                raise InputError(f'"{file}", line {line}, column "{column}": {found}')
            values.append(number)
        return np.array(values).reshape(len(rows), -1)

    def _number(self, cell: str) -> int | float | None:
        if self.decimal == "," and "." in cell:  # it may group thousands
            return None
        try:
            number = float(cell.replace(self.decimal or ".", "."))
        except ValueError:
            return None
        return int(cell) if cell.lstrip("+-").isdecimal() and abs(number) < 2**63 else number  # ids need all 64 bits


@dataclass(frozen=True)
class ParquetReader(_TableReader):
    """A .parquet file, or a folder of them, with a sample in each row. A cell may hold a list, of any length.

    It needs the extra `parquet`. Columns go to inputs as those of a CSV file do.
    """

    name = "parquet"

    def read(self, source: str | os.PathLike[str], request: ReadRequest) -> Samples:
        parquet, intake, order = require("pyarrow.parquet", "parquet"), Intake(request), _ColumnOrder()
        for file in intake.files(source, PARQUET):
            with reading(file, "a Parquet file"), parquet.ParquetFile(file, **_STREAMING) as table:
                schema = table.schema_arrow
                index = (schema.pandas_metadata or {}).get("index_columns", ())
                names = [name for name in schema.names if name not in index]
                lists = [field.name for field in schema if field.type.num_fields]
                choice = order.keep(file, self._choose(intake, file, names, lists))
                first = 0
                for batch in table.iter_batches(_ROWS, columns=list(itertools.chain(*choice.values()))):
                    _add_batch(intake, batch.to_pydict(), choice, Origin(str(file), first))
                    first += len(batch)
        return intake.samples(f'"{source}" has no samples')


class _Totals:
    """Finds a spreadsheet's row of totals, which would stretch every range."""

    _sums: Any = 0.0
    _last: Any = 0.0

    def add(self, values: Mapping[str, Any]) -> None:
        if numbers := [rows for rows in values.values() if rows.dtype.kind in "if"]:
            table = np.nan_to_num(np.hstack(numbers).astype(float), posinf=0, neginf=0)
            self._sums, self._last = self._sums + table.sum(0), table[-1]

    def are_last_row(self) -> bool:
        return bool(np.any(self._last) and np.allclose(self._sums, 2 * self._last, atol=0))


class _ColumnOrder:
    """Holds every file of a folder to the columns of the first, in whatever order it has them."""

    _first: Choice | None = None

    def keep(self, file: Path, choice: Choice) -> Choice:
        self._first = self._first or choice
        if any(set(choice[name]) != set(columns) for name, columns in self._first.items()):
            raise InputError(f'"{file}" has other columns than the files before it')
        return self._first


def _add_batch(intake: Intake, cells: Mapping[str, list[Any]], choice: Choice, origin: Origin) -> None:
    """Each run of rows whose lists have the same lengths goes in together."""
    rows = []
    for number in range(len(next(iter(cells.values())))):
        row = {}
        for name, columns in choice.items():
            values = [cells[column][number] for column in columns]
            try:
                row[name] = np.array(values[0]) if len(values) == 1 else np.hstack(values)
            except ValueError:  # lists of lists that are not square
                row[name] = np.array(None)
            if row[name].dtype.hasobject:
                raise InputError(f'{origin.sample(number)} has a cell for "{name}" that is empty, or is no array')
        rows.append(row)
    first = origin.first
    for _, group in itertools.groupby(rows, lambda row: [value.shape for value in row.values()]):
        run = list(group)
        _add(intake, {name: np.stack([row[name] for row in run]) for name in choice}, Origin(origin.file, first))
        first += len(run)


def _add(intake: Intake, values: Mapping[str, Any], origin: Origin) -> None:
    """Take rows, each in the shape of one of the model's samples if it has that many values."""
    leaves: dict[Key, Any] = {}
    for name, rows in values.items():
        kind = intake.inputs[name]
        if rows.ndim < 3 and kind.shape and _width(kind) == rows[0].size:
            rows = rows.reshape(len(rows), *kind.shape[1:])
        leaves[(name,)] = in_memory(rows)
    intake.add(leaves, origin, "samples", keep=True)


def _width(kind: ValueType) -> int | None:
    """The values in one sample, if the model fixes that."""
    sizes = [size for size in (kind.shape or ())[1:] if isinstance(size, int)]
    return math.prod(sizes) if kind.shape is not None and len(sizes) == len(kind.shape[1:]) else None
