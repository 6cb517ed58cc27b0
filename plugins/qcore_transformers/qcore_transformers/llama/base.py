"""The description that a float GGUF file gives of a model. Its matrices are found in the model by their content.

A converter splits, stacks, transposes and reorders the model's matrices, and now and then scales one. So each row gets
a fingerprint, which is looked up among those of the model's rows; what is left, among those of its columns; then
without regard to the order within a row; and last by the signs alone.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from qcore import Graph, InputError
from qcore.graph import release
from qcore_transformers.llama import mixes
from qcore_transformers.llama.container import FLOAT_TYPES, PUBLISHED, Stored, read_float_file, rows_at_once
from qcore_transformers.llama.description import HEAD, TABLE, Description, Matrix, as_rows, block_of
from qcore_transformers.llama.source import Source
from qcore_transformers.pretrained import Pretrained

#: A parameter with a shorter side is no layer's weight, and a converter may do anything to it.
_SHORTEST_SIDE = 32
#: The most that rounding to 16 bits changes a scaled weight: by this share, or by this much.
_ROUNDING, _SMALLEST = 2.0**-6, 2.0**-23
#: What a fingerprint is taken of, given rows in 16 bits.
View = Callable[[Tensor], Tensor]
#: Finding reads both the file and the model, and a search asks for each of its trials.
_known: WeakKeyDictionary[Graph, dict[object, Description]] = WeakKeyDictionary()


def check_base(path: Path, model: Pretrained) -> None:
    """Refuse what can be told without the model's weights."""
    if not path.is_file():
        raise InputError(f'the base "{path}" is no file; give the path of a float GGUF, which "hf download" can fetch')
    width = read_float_file(path)[1][TABLE].shape[-1]
    config = model.config.get_text_config()
    if width != (own := getattr(config, "embedding_size", None) or getattr(config, "hidden_size", width)):
        raise InputError(f'the base "{path}" is of another model: it is {width:,} features wide, and "{model}" {own:,}')


def describe(source: Source, path: Path) -> Description:
    known, version = _known.setdefault(source.graph, {}), (path.resolve(), path.is_file() and path.stat().st_mtime_ns)
    if version not in known:
        known[version] = _describe(source, path)
    return known[version]


def _describe(source: Source, path: Path) -> Description:
    keys, stored = read_float_file(path)
    finder = _Finder(source, stored)
    found = finder.find_all()
    missed = [name for name in finder.sought if name not in found and mixes.is_quantized(name, stored[name].shape)]
    used = {parameter for matrix in found.values() for parameter in matrix.parameters}
    tables = list(found[TABLE].parameters) if TABLE in found else []
    unused = [name for name in finder.matrices if name not in used]
    ties = {name: table for name in unused for table in tables if source.are_equal(name, table)}

    has_kept = any(tensor.type == PUBLISHED for tensor in stored.values())
    needed = [name for name in unused if name not in ties and _is_needed(source, name, experts=not has_kept)]
    if needed or not found:
        raise _mismatch(source, path, needed, len(found), len(missed))

    matrices = {name: matrix for name, matrix in found.items() if mixes.is_quantized(name, matrix.shape)}
    return Description(keys, {**stored, **matrices}, ties)


def _is_needed(source: Source, parameter: str, *, experts: bool) -> bool:
    """Whether a file without this matrix must be of another model."""
    shape = source.shapes[parameter]
    if min(shape[-2:]) < _SHORTEST_SIDE or (len(shape) > 2 and not experts):
        return False
    return block_of(parameter) >= 0 or shape[0] == source.model.config.get_text_config().vocab_size


def _mismatch(source: Source, path: Path, needed: list[str], found: int, missed: int) -> InputError:
    about = f'the base "{path}" is of another model'
    if not found:
        about += ", or of another checkpoint of it: the two have no matrix in common"
    elif missed:
        about += f', such as one from before fine-tuning: it lacks the values of "{needed[0]}" ({len(needed)} in all)'
    else:
        about += f': it has nothing for "{needed[0]}" ({len(needed)} in all)'
    return InputError(f"{about}. Convert this very checkpoint, with any adapter merged")


class _Finder:
    def __init__(self, source: Source, stored: Mapping[str, Stored]) -> None:
        self._source, self._stored = source, stored
        self.matrices = [name for name, shape in source.shapes.items() if len(shape) > 1]
        self.sought = sorted(
            (name for name, tensor in stored.items() if len(tensor.shape) > 1 and tensor.type in FLOAT_TYPES),
            key=lambda name: (block_of(name), name == HEAD),
        )
        #: The converter has rounded the model's values to this.
        self._type = torch.bfloat16 if any(tensor.type == "BF16" for tensor in stored.values()) else torch.float16
        self._used: set[str] = set()
        #: Most blocks have their rows in the same order, which is kept once.
        self._orders: dict[bytes, Tensor] = {}

    def find_all(self) -> dict[str, Matrix]:
        found: dict[str, Matrix] = {}
        rounds: list[tuple[View, bool, Callable[[Matrix, Stored], Matrix | None] | None]] = [
            (_as_it_is, False, None),
            (_as_it_is, True, None),
            (_sorted, False, self._with_columns),
            (_signs, False, self._with_factors),
        ]
        for view, transposed, complete in rounds:
            left = [name for name in self.sought if name not in found]
            lengths = {self._stored[name].shape[-1] for name in left}
            candidates = [
                name
                for name in self.matrices
                if name not in self._used and self._source.shapes[name][-2 if transposed else -1] in lengths
            ]
            if not candidates:
                continue
            index = _Index({name: self._prints(self._rows(name, transposed), view) for name in candidates})
            for name in left:
                matrix = self._find(name, index, view, transposed)
                if matrix and (matrix := complete(matrix, self._stored[name]) if complete else matrix):
                    found[name] = matrix
                    self._used.update(matrix.parameters)
        return found

    def _rows(self, parameter: str, transposed: bool) -> Iterator[Tensor]:
        rows = as_rows(self._source.value(parameter), transposed)
        yield from rows.split(rows_at_once(rows.shape[1]))
        release(rows)

    def _prints(self, pieces: Iterable[Tensor], view: View) -> Tensor:
        return torch.cat([_fingerprints(view(piece.to(self._type))) for piece in pieces])

    def _find(self, name: str, index: _Index, view: View, transposed: bool) -> Matrix | None:
        """Rows repeat, as in tied tables and copied layers. So each step takes the parameter that has most."""
        tensor = self._stored[name]
        prints = self._prints(tensor.rows(), view)
        rows, parameters, start = torch.full_like(prints, -1), {}, 0
        while len(left := (rows < 0).nonzero()[:, 0]):
            places = {
                holder: index.places(holder, prints[left]) for holder in index.holders(prints[left[0]], block_of(name))
            }
            if not places:
                return None
            best = max(places, key=lambda holder: (int((places[holder] >= 0).sum()), self._rank(name, holder)))
            rows[left] = places[best].where(places[best] < 0, places[best] + start)
            parameters[best], start = transposed, start + index.height(best)
        is_whole = len(rows) == start and rows.equal(torch.arange(start))
        order = None if is_whole else self._orders.setdefault(rows.numpy().tobytes(), rows)
        return Matrix(tensor.shape, parameters, order)

    def _rank(self, name: str, parameter: str) -> tuple[bool, ...]:
        """Among parameters with the same values. A table that is also the head takes the head's, which are tuned."""
        wants_head = name == HEAD or (name == TABLE and HEAD not in self._stored)
        return parameter not in self._used, self._source.is_table(parameter) != wants_head

    def _with_columns(self, matrix: Matrix, tensor: Stored) -> Matrix | None:
        """The rows are found, but their numbers are in another order."""
        given = torch.cat(list(matrix.values(self._source.value))).to(self._type)
        wanted = tensor.value().flatten(0, -2).to(self._type)
        columns = _Index({"": _fingerprints(given.T)}).places("", _fingerprints(wanted.T))
        return replace(matrix, columns=columns) if (columns >= 0).all() else None

    def _with_factors(self, matrix: Matrix, tensor: Stored) -> Matrix | None:
        """The rows have the same signs, so each may be a multiple of the model's."""
        factors = []
        for given, wanted in zip(matrix.values(self._source.value), tensor.rows(), strict=True):
            given, wanted = given.double(), wanted.double()
            factor = ((given * wanted).sum(1) / given.square().sum(1)).nan_to_num(1)
            if not torch.allclose(given * factor[:, None], wanted, _ROUNDING, _SMALLEST):
                return None
            factors.append(factor.float())
        is_scaled = (torch.cat(factors) - 1).abs().max() > _ROUNDING  # as opposed to trained a little further
        return replace(matrix, factors=torch.cat(factors)) if is_scaled else None


class _Index:
    """Where each fingerprint is found, among the rows of some parameters."""

    def __init__(self, prints: Mapping[str, Tensor]) -> None:
        self._sorted = {name: values.sort(stable=True) for name, values in prints.items()}
        self._by_block: dict[int, list[str]] = defaultdict(list)
        for name in prints:
            self._by_block[block_of(name)].append(name)

    def height(self, name: str) -> int:
        return len(self._sorted[name].values)

    def holders(self, fingerprint: Tensor, block: int) -> list[str]:
        """The parameters of this block that have such a row, or else those of any."""
        near = [name for name in self._by_block[block] if self._has(name, fingerprint)]
        return near or [name for name in self._sorted if self._has(name, fingerprint)]

    def _has(self, name: str, fingerprint: Tensor) -> bool:
        values = self._sorted[name].values
        return bool(values[min(int(torch.searchsorted(values, fingerprint)), len(values) - 1)] == fingerprint)

    def places(self, name: str, prints: Tensor) -> Tensor:
        """The row of each, or -1. Rows that repeat are taken in turn, so that copied experts keep their own codes."""
        values, rows = self._sorted[name]
        wanted, order = prints.sort(stable=True)
        earlier = torch.arange(len(wanted)) - torch.searchsorted(wanted, wanted)
        first, end = torch.searchsorted(values, wanted), torch.searchsorted(values, wanted, right=True)
        places = rows[torch.minimum(first + earlier, end - 1)].where(first < end, -1)
        return torch.empty_like(places).index_put_((order,), places)


def _as_it_is(rows: Tensor) -> Tensor:
    return rows


def _sorted(rows: Tensor) -> Tensor:
    return rows.view(torch.int16).sort(1).values


def _signs(rows: Tensor) -> Tensor:
    return rows.signbit().to(torch.int16)


def _fingerprints(rows: Tensor) -> Tensor:
    """A number for each row of 16-bit values: a sum of its bits with random weights, which wraps around."""
    length = rows.shape[1]
    words = torch.nn.functional.pad(rows.view(torch.int16), (0, length % 2)).contiguous().view(torch.int32)
    return (words * _weights(words.shape[1])).sum(1) + length


@cache
def _weights(count: int) -> Tensor:
    return torch.randint(1 << 62, (count,), generator=torch.Generator().manual_seed(0)) | 1
