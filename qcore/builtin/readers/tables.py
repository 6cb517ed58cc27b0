"""Samples from the rows of CSV and Parquet files, a few hundred rows at a time."""

from __future__ import annotations

import itertools
import math
import os
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np

from qcore.damage import reading, require
from qcore.data.arrays import in_memory
from qcore.data.chunks import Origin
from qcore.data.conversion import is_text
from qcore.data.delimited import CsvLayout, Row
from qcore.data.intake import Intake
from qcore.data.naming import Key
from qcore.data.shapes import Dims, lacks_batch
from qcore.errors import InputError, listing, suggest
from qcore.execute.reading import ReadRequest
from qcore.execute.samples import Samples
from qcore.folders import CSV, PARQUET
from qcore.graph.operation import ValueType

_ROWS = 256
_DIALECT = "if need be, give --reader csv: with skip=LINES for a title, delimiter=CHARACTER, or decimal=,"
_NO_TOKENIZER = "; to tokenize the text of a CSV file, give a model from transformers and --reader processor"
#: A number whose point may as well group thousands, where cells are separated as in locales with a decimal comma.
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}\.\d{3}")
#: Without these, pyarrow loads a whole row group, which may be the whole file.
_STREAMING = {"buffer_size": 1 << 20, "pre_buffer": False}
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
                is_title = sum(map(bool, names)) == 1
                hint = f', only "{"".join(names)}"; {self.too_few}' if is_title else suggest(name, names)
                raise InputError(f'"{file}" has no column "{name}"{hint}')
        kept = [name for name in self.columns or names if name and name not in self.drop]
        (first, kind), *others = intake.inputs.items()
        if others or (first in kept and (first in lists or _width(intake, first) == 1)):
            if lacking := next((name for name in intake.inputs if name not in kept), None):
                hint = _NO_TOKENIZER if lacking == "input_ids" else ""
                raise InputError(f'"{file}" has no column for the input "{lacking}"{hint or suggest(lacking, kept)}')
            choice = {name: [name] for name in intake.inputs}
        elif vectors := [name for name in kept if name in lists]:
            choice = {first: kept if self.columns else vectors}
        elif kept and _width(intake, first) in (None, len(kept)):
            choice = {first: kept}
        else:
            found = f"{len(kept)} column{'s' * (len(kept) != 1)} ({listing(kept, 12)})"
            too_many = len(kept) > (_width(intake, first) or 0)
            advice = f"leave some out, as in --reader {self.name}:drop={kept[-1]}" if too_many else self.too_few
            raise InputError(f'input "{first}" takes {kind}, but "{file}" has {found}; {advice}')
        used, counts = dict.fromkeys(itertools.chain(*choice.values())), Counter(names)
        if repeated := next((name for name in used if counts[name] > 1), None):
            raise InputError(f'"{file}" has two columns called "{repeated}"')
        unused = [name or "one without a name" for name in names if name not in used]
        intake.notes.append(f"columns: {listing(used)}" + (f"; ignored {listing(unused)}" if unused else ""))
        return choice


@dataclass(frozen=True)
class CsvReader(CsvLayout, _TableReader):
    """A .csv or .tsv file, or a folder of them, with a sample in each row.

    An input takes the column of its name. Failing that, a model's only input takes all columns in order, or those in
    `columns`. Nothing about the file is guessed: describe it as in `--reader 'csv:delimiter=;,decimal=,,skip=1'`.
    """

    #: The decimal mark. By default a point, but between semicolons a number such as 1.234 is then refused.
    decimal: Literal[".", ","] | None = None

    name = "csv"
    too_few = layout_advice = _DIALECT

    def read(self, source: str | os.PathLike[str], request: ReadRequest) -> Samples:
        intake, choice = Intake(request), Choice()
        for file in intake.files(source, CSV):
            names, rows = self.table(file)
            if not names:
                continue
            choice = _in_first_order(choice, file, self._choose(intake, file, names))
            first, totals = 0, _Totals()
            while chunk := list(itertools.islice(rows, _ROWS)):
                values = {name: self._values(file, chunk, names, choice[name], intake.inputs[name]) for name in choice}
                _add(intake, values, Origin(str(file), first))
                totals.add(values)
                first += len(chunk)
            if first > 2 and totals.are_last_row():
                intake.notes.append(f'the last row of "{file}" is the sum of the others; remove it if it is no sample')
        return intake.samples(f'"{source}" has no samples')

    def _values(self, file: Path, rows: list[Row], names: list[str], columns: list[str], kind: ValueType) -> Any:
        places = {name: place for place, name in enumerate(names)}
        if is_text(kind):
            return np.array([[cells[places[column]] for column in columns] for _, cells in rows])
        values = []
        for (line, cells), column in itertools.product(rows, columns):
            try:
                values.append(self._number(cells[places[column]]))
            except InputError as error:
                raise InputError(f'"{file}", line {line}, column "{column}": {error}') from None
        return np.array(values).reshape(len(rows), -1)

    def _number(self, cell: str) -> int | float:
        if not cell:
            raise InputError("it is empty; fill it, or remove the row")
        if self.decimal == "," and "." in cell:
            raise InputError(f'"{cell[:40]}" has a point, though decimal=, is given; save it without grouped thousands')
        if self.decimal is None and self.delimiter == ";" and _AMBIGUOUS.fullmatch(cell):
            raise InputError(f'the point in "{cell}" may group thousands; if it does not, add decimal=.')
        try:
            number = float(cell.replace(self.decimal or ".", "."))
        except ValueError:
            raise InputError(
                f'"{cell[:40]}" is no number; write it plainly, as in -1234.5, or drop=COLUMN; {_DIALECT}'
            ) from None
        return int(cell) if cell.lstrip("+-").isdecimal() and abs(number) < 2**63 else number  # ids need all 64 bits


@dataclass(frozen=True)
class ParquetReader(_TableReader):
    """A .parquet file, or a folder of them, with a sample in each row. A cell may hold a list, of any length.

    It needs the extra `parquet`. Columns go to inputs as those of a CSV file do.
    """

    name = "parquet"

    def read(self, source: str | os.PathLike[str], request: ReadRequest) -> Samples:
        parquet, intake, choice = require("pyarrow.parquet", "parquet"), Intake(request), Choice()
        for file in intake.files(source, PARQUET):
            with reading(file, "a Parquet file"), parquet.ParquetFile(file, **_STREAMING) as table:
                schema = table.schema_arrow
                index = (schema.pandas_metadata or {}).get("index_columns", ())
                names = [name for name in schema.names if name not in index]
                lists = [field.name for field in schema if field.type.num_fields]
                choice = _in_first_order(choice, file, self._choose(intake, file, names, lists))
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


def _in_first_order(first: Choice, file: Path, choice: Choice) -> Choice:
    """Hold every file of a folder to the columns of the first, if there was one, in whatever order it has them."""
    if any(set(choice[name]) != set(columns) for name, columns in first.items()):
        raise InputError(f'"{file}" has other columns than the files before it')
    return first or choice


def _add_batch(intake: Intake, cells: Mapping[str, list[Any]], choice: Choice, origin: Origin) -> None:
    """Each run of rows whose lists have the same lengths goes in together."""
    rows = []
    for number in range(len(next(iter(cells.values())))):
        row = {}
        for name, columns in choice.items():
            values = [cells[column][number] for column in columns]
            try:
                row[name] = np.array(values[0], ndmin=1) if len(values) == 1 else np.hstack(values)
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
        if rows.ndim < 3 and _width(intake, name) == rows[0].size:
            rows = rows.reshape(len(rows), *_sample_dims(intake, name))
        leaves[(name,)] = in_memory(rows)
    intake.add(leaves, origin, "samples", keep=True)


def _sample_dims(intake: Intake, name: str) -> Dims:
    """An input's shape without its batch axis, if it has one."""
    kind = intake.inputs[name]
    dims = kind.shape or ()
    is_whole = not is_text(kind) and lacks_batch(dims, only_input=len(intake.inputs) == 1)
    return dims if is_whole else dims[1:]


def _width(intake: Intake, name: str) -> int | None:
    """The values in one sample of an input, if the model fixes that."""
    dims = _sample_dims(intake, name)
    sizes = [size for size in dims if isinstance(size, int)]
    return math.prod(sizes) if intake.inputs[name].shape is not None and len(sizes) == len(dims) else None
