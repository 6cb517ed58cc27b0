"""Saturation of a live module, through forward hooks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from statistics import fmean
from typing import Any, Protocol, Self, runtime_checkable

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils.hooks import RemovableHandle

import qcore
from qcore.errors import suggest
from qcore_analyze.saturation.features import Features, Settings, check_count, warning_once
from qcore_analyze.saturation.outputs import CONVOLUTIONS, take_samples
from qcore_analyze.saturation.spectrum import Saturation
from qcore_analyze.saturation.writers import CovarianceWriter

_TRACKED = (nn.Linear, nn.RNNBase, nn.RNNCellBase, *CONVOLUTIONS)
_METHODS = ("cumvar99", "simpson_di", "all")

LayerFilter = str | Iterable[str] | Callable[[str, nn.Module], bool]


@runtime_checkable
class Writer(Protocol):
    """Such as TensorBoard's `SummaryWriter`. If it has a method `flush`, that is called after each period."""

    def add_scalar(self, tag: str, value: float, step: int, /) -> object: ...


@runtime_checkable
class RecordWriter(Protocol):
    """A writer that takes each period's whole records. It too may have a method `flush`."""

    def add_records(self, records: Sequence[Saturation], step: int, /) -> object: ...


@runtime_checkable
class _Buffered(Protocol):
    def flush(self) -> object: ...


class SaturationTracker:
    """Within its `with` block, follows the outputs of a module's linear, convolutional and recurrent layers.

    It changes no output or gradient. `step()` logs and starts a new period. `results()` gives the records of the open
    period, or else of the last.

    - `method` chooses what is logged. "cumvar99", the default, is `saturation`, and "simpson_di" is `simpson`. "all"
      adds the trace and the log-determinant to both. `average` logs the mean saturation of the layers too.
    - `reduction` is by default "channelwise": each position of a convolution is an observation. "mean", "max" and
      "median" pool the positions, and "flatten" makes them features.
    - `timesteps` is "all", or "last" for only each sequence's last step in an LSTM, GRU or RNN. Pack a padded batch, or
      that step is padding.
    - `layers` is glob patterns, or a function of a name and a module. Every `interval`-th batch is taken.
    - `max_samples` is the most that a layer takes in a mode and period. They are counted along its output's first axis,
      or a recurrent layer's batch axis.
    - `max_width` is 4,096 by default. Of a wider layer a seeded choice of features is tracked, with a logged warning. A
      layer takes 8 × width² bytes in each mode.
    - `covariance` keeps that matrix in each record.
    - `writer` is one writer or a list. Your own needs `add_scalar(tag, value, step)` or `add_records(records, step)`.

    These are the tags. The mode is "train" or "eval", by the tracked module's own flag, and `_{reduction}` follows a
    convolution's name.

    - `{mode}-{layer}-percent_saturation-{cumvar99|simpson_di}`
    - `{mode}-{layer}-intrinsic_dimensionality`
    - `{mode}-{layer}-{trace|log_determinant}`
    - `{mode}-average_saturation-{cumvar99|simpson_di}`

    Outputs with NaN or infinity are left out with a warning. Each process of a distributed run sees only its own
    batches, and the replicas of `nn.DataParallel` are not tracked.
    """

    def __init__(
        self,
        module: nn.Module,
        threshold: float = 0.99,
        writer: Writer | RecordWriter | Sequence[Writer | RecordWriter] | None = None,
        *,
        method: str = "cumvar99",
        reduction: str = "channelwise",
        layers: LayerFilter | None = None,
        interval: int = 1,
        max_width: int = 4096,
        max_samples: int | None = None,
        timesteps: str = "all",
        average: bool = False,
        covariance: bool = False,
    ) -> None:
        if not isinstance(module, nn.Module):
            raise qcore.InputError(f"the tracker takes an nn.Module, not a {type(module).__name__}")
        if method not in _METHODS:
            raise qcore.InputError(f'there is no method "{method}"{suggest(str(method), _METHODS)}')
        check_count("interval", interval)
        if max_samples is not None:
            check_count("max_samples", max_samples)
        self._module, self._writers, self._warn = module, _list_writers(writer), warning_once()
        self._method, self._average = method, average
        self._interval, self._max_samples = interval, max_samples
        covariance = covariance or any(isinstance(each, CovarianceWriter) for each in self._writers)
        self._settings = Settings(threshold, reduction, max_width, timesteps, covariance)
        self._names = _choose(module, layers)
        self._hooks: list[RemovableHandle] = []
        self._open: dict[tuple[str, nn.Module], Features] = {}
        self._samples = Counter[tuple[str, nn.Module]]()
        self._last: list[Saturation] = []
        self._batches, self._sampled, self._periods = Counter[str](), True, 0

    def __enter__(self) -> Self:
        if self._hooks:
            raise qcore.InputError("this tracker is in use already; its with blocks cannot be nested")

        # Plain functions, which a deep copy of the module shares; it would copy a method's tracker with it.
        def before(module: nn.Module, inputs: Any) -> None:
            if module is self._module:
                self._sampled = self._batches[self._mode] % self._interval == 0
                self._batches[self._mode] += 1

        def after(layer: nn.Module, inputs: Any, output: Any) -> None:
            if self._sampled and layer in self._names:
                self._observe(layer, output)

        self._hooks = [self._module.register_forward_pre_hook(before)]
        # Ahead of the user's hooks, which may change the output.
        self._hooks += [layer.register_forward_hook(after, prepend=True) for layer in self._names]
        return self

    def __exit__(self, *error: object) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def results(self) -> list[Saturation]:
        """One record for each layer and mode: of the open period, or of the last one if this has seen nothing."""
        return self._measure() or list(self._last)

    def step(self, step: int | None = None) -> list[Saturation]:
        """Log the open period under `step`, by default its number from 0. Start a new one, and return the records."""
        records, step = self._measure(), self._periods if step is None else step
        self._last, self._open, self._periods = records or self._last, {}, self._periods + 1
        self._batches, self._samples, self._sampled = Counter(), Counter(), True
        scalars = [scalar for record in records for scalar in _scalars(record, self._method)]
        if self._average:
            scalars += _averages(records, self._method)
        for writer in self._writers:
            if isinstance(writer, Writer):
                for tag, value in scalars:
                    writer.add_scalar(tag, value, step)
            if isinstance(writer, RecordWriter):
                writer.add_records(records, step)
            if isinstance(writer, _Buffered):
                writer.flush()
        return records

    @property
    def _mode(self) -> str:
        return "train" if self._module.training else "eval"

    def _observe(self, layer: nn.Module, output: Any) -> None:
        """The sums are taken at once, so what later changes the output in place does not reach them."""
        key, name = (self._mode, layer), self._names[layer]
        room = None if self._max_samples is None else self._max_samples - self._samples[key]
        if room == 0:
            return
        if isinstance(output, tuple):
            output = output[0]
        values = output.data if isinstance(output, PackedSequence) else output
        if not isinstance(values, Tensor) or not values.is_floating_point():
            self._warn(f'"{name}" gives no real-valued tensor, and is left out')
            return
        if self._settings.timesteps == "last" and isinstance(layer, nn.RNNCellBase):
            self._warn(f'"{name}" is a cell, whose last time step is not known; each of its steps counts')
        output = output._replace(data=values.detach()) if isinstance(output, PackedSequence) else values.detach()
        values, samples = take_samples(layer, output, room, self._settings.timesteps)
        if key not in self._open:
            self._open[key] = Features(name, self._settings, isinstance(layer, CONVOLUTIONS), self._warn)
        self._open[key].add(values)
        self._samples[key] += samples

    def _measure(self) -> list[Saturation]:
        keys = ((mode, layer) for mode in ("train", "eval") for layer in self._names)
        return [record for key in keys if key in self._open and (record := self._open[key].result(key[0]))]


def _list_writers(given: object) -> list[object]:
    if given is None:
        return []
    if isinstance(given, Writer | RecordWriter):
        return [given]
    writers = list(given) if isinstance(given, list | tuple) else [given]
    for writer in writers:
        if not isinstance(writer, Writer | RecordWriter):
            kind = type(writer).__name__
            raise qcore.InputError(f"the writer needs a method add_scalar or add_records, which a {kind} lacks")
    return writers


def _choose(module: nn.Module, layers: LayerFilter | None) -> dict[nn.Module, str]:
    names: dict[nn.Module, str] = {
        layer: name or type(layer).__name__ for name, layer in module.named_modules() if isinstance(layer, _TRACKED)
    }
    if callable(layers):
        names = {layer: name for layer, name in names.items() if layers(name, layer)}
    elif layers is not None:
        chosen = set()
        for pattern in [layers] if isinstance(layers, str) else layers:
            if not (hits := [name for name in names.values() if name == pattern or fnmatchcase(name, pattern)]):
                hint = suggest(pattern, names.values())
                raise qcore.InputError(f'the pattern "{pattern}" matches no layer{hint}')
            chosen.update(hits)
        names = {layer: name for layer, name in names.items() if name in chosen}
    if not names:
        among = "the module has" if layers is None else "the filter leaves"
        raise qcore.InputError(f"{among} no linear, convolutional or recurrent layer to track")
    return names


def _percentages(record: Saturation, method: str) -> dict[str, float]:
    both = {"cumvar99": record.saturation, "simpson_di": record.simpson}
    return both if method == "all" else {method: both[method]}


def _averages(records: list[Saturation], method: str) -> list[tuple[str, float]]:
    """The plain mean of the layers in each mode, whatever their widths."""
    values: dict[str, list[float]] = {}
    for record in records:
        for name, value in _percentages(record, method).items():
            values.setdefault(f"{record.mode}-average_saturation-{name}", []).append(value)
    return [(tag, fmean(layers)) for tag, layers in values.items()]


def _scalars(record: Saturation, method: str) -> Iterator[tuple[str, float]]:
    stem = f"{record.mode}-{record.layer}" + (f"_{record.reduction}" if record.reduction else "")
    for name, value in _percentages(record, method).items():
        yield f"{stem}-percent_saturation-{name}", value
    yield f"{stem}-intrinsic_dimensionality", record.intrinsic_dimension
    if method == "all":
        yield f"{stem}-trace", record.trace
        yield f"{stem}-log_determinant", record.log_determinant
