"""The module that a user calibrates, scores, trains and exports."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Iterator, Mapping, Set
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self, get_args

import torch
from torch import Tensor, nn

import qcore
from qcore import Graph, InputError, Job, PassEntry, QuantConfig, Recipe, Registry, Result
from qcore.errors import suggest
from qcore_fxfront import failures, layouts, standalone
from qcore_fxfront.connected import Connected
from qcore_fxfront.grids import Grids
from qcore_fxfront.notes import Notes
from qcore_fxfront.recording import Recording

log = logging.getLogger(__name__)

Mode = Literal["float", "calibrate", "quantized"]
#: The stages whose passes rewrite the float graph and need no quantizers.
_REWRITING = ("prepare", "transform")
#: How the key of a constant ends that is no tensor of the user's module.
_GENERATED = re.compile(r"(_in|\bconstant|\blifted_tensor)(_\d+)?$")


@contextmanager
def own_autograd() -> Iterator[None]:
    """A user may switch modes inside their evaluation's no_grad, but passes train and parameters must be real."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


def _check_formats(result: Result, target: qcore.Target) -> None:
    for port, quantizer in result.config.items():
        is_weight = port.value(result.graph) in result.graph.constants
        target.check(quantizer.spec, "weights" if is_weight else "activations")


def _mismatch(result: Result, plan: QuantConfig, other: Job) -> str | None:
    """Why a result, whose own backend has this plan, does not suit the backend of another job."""
    try:
        _check_formats(result, other.target)
    except InputError as error:
        return str(error)
    ours, theirs = ((c.integer_bias, c.bias_bits, {port for port, _ in c.items()}) for c in (plan, other.plan()))
    return None if ours == theirs else f"{other.target.name} has other rules for what is quantized"


class Quantizable(Connected):
    """A captured module. Make one with `prepare` or `to_module`.

    - Calibration keeps an even spread of at most `max_samples`, 1,024. `state_dict()` holds the scales too, so it loads
      without calibration.
    - `apply(passes, data)` runs passes, and writes the source again. `graph`, `source`, `report` and `result()` show
      the current state.
    - `export(path, backend)` calibrates anew, with a warning, if that backend has other rules.
    - The files of `export_torch(path, *arguments)` take tensors by position, and return a tensor, a dict or a flat
      tuple. `torch.cond` is refused there.
    - In training, a range widens when its values outgrow it, so an adapter that starts at zero is not clipped. No
      gradient passes an operator that runs in ONNX Runtime, which is all that `to_module` warns of.
    """

    quantization: Grids | None

    def __init__(
        self,
        graph: Graph,
        recipe: Recipe,
        backend: str,
        *,
        folder: Path | None = None,
        registry: Registry | None = None,
        own_layers: Mapping[str, nn.Module] | None = None,
    ) -> None:
        super().__init__(graph, folder, registry, own_layers or {})
        self.recipe, self.backend = recipe, backend
        #: The most samples that calibration keeps, spread evenly over all that it is shown.
        self.max_samples = 1024
        #: The report of the last calibration.
        self.report: dict[str, Any] = {}
        self._mode: Mode = "float"
        self._recording, self._pending = Recording(), False
        # It goes into the state_dict, but is no buffer: weight averaging would average its text.
        self._layout: Tensor | None = None
        self._regenerate(graph)
        self.register_module("quantization", None)
        self._write_source()

    @property
    def mode(self) -> Mode:
        """In "calibrate" it runs in float and keeps the inputs. The recipe runs on them when that mode is left."""
        return self._mode

    @mode.setter
    def mode(self, mode: Mode) -> None:
        if mode not in get_args(Mode):
            raise InputError(f'there is no mode "{mode}"{suggest(str(mode), get_args(Mode))}')
        if mode != "calibrate":
            self._calibrate(required=mode == "quantized")
        elif self._mode != mode:
            self._recording = Recording(self.max_samples)
        self._mode = mode

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        arguments, feed = self._arguments(args, kwargs)
        if self._mode == "quantized" and self.quantization is not None:
            self._connect()  # a parameter's storage may have been replaced
            config = self.quantization.config(self.graph)
            if self.training and torch.is_grad_enabled():
                with self.quantization.following(config):
                    return self._simulate(feed, config)
            return self._simulate(feed, config)
        result = self._source.module_class.forward(self, *arguments)
        if self._mode == "calibrate":
            self._recording.add(feed, self._batch_size(feed))
            self._pending = True
        return result

    def result(self) -> Result:
        """The module as it is now, as a `qcore.Result` that later training does not change."""
        self._calibrate(required=True)
        assert self.quantization is not None
        self._connect()
        with torch.no_grad():
            config = self.quantization.config(self.graph, frozen=True)
        return Result(self.snapshot(), config, self.recipe, self.backend, self.report, self._registry)

    def export(self, path: str | os.PathLike[str], backend: str | None = None) -> Any:
        """Write the quantized model. A backend with other rules gets its own scales, from the kept samples."""
        result, backend = self.result(), backend or self.backend
        if backend != self.backend and self._recording:
            with own_autograd():
                job = self._start(self._recording, backend=backend)
                if mismatch := _mismatch(result, self._start(self._recording).plan(), job):
                    log.warning("%s; so scales are chosen anew. To simulate or train those, prepare with it", mismatch)
                    result = qcore.finish(job)
        target = qcore.start(result.graph, recipe="float", backend=backend, registry=self._registry).target
        _check_formats(result, target)
        # A state_dict of an earlier release does not say how narrow its biases are.
        result.config.bias_bits = min(result.config.bias_bits, target.bias_bits)
        target.constrain(result.graph, result.config)
        export = result.export(path, backend)
        for note in export.notes:
            log.log(logging.INFO if backend == result.backend else logging.WARNING, "%s", note)
        return export

    def export_torch(self, path: str | os.PathLike[str], /, *args: Any, **kwargs: Any) -> None:
        """Write a file that torch alone runs: `.pt2`, or TorchScript for `.pt`. The rest is one call of the module."""
        standalone.write(self.result(), Path(path), self._arguments(args, kwargs)[1])

    def apply(self, passes: Any, data: Any = None) -> Self:
        """Run passes on the graph, and write the source again. Given a function, this is nn.Module's own method."""
        if callable(passes):
            return super().apply(passes)
        self._calibrate(required=False)
        passes = [passes] if isinstance(passes, str | PassEntry) else list(passes)
        with own_autograd():
            job = self._start(data, recipe={"extends": "none"}, passes=["fold-constants", "clean-up", *passes])
            samples = job.data or self._recording or None
            if any(job.registry.get(PassEntry, name).stage not in _REWRITING for name in job.pending):
                earlier = {} if self.quantization is None else {"model": self.result(), "recipe": None}
                self._take(qcore.finish(self._start(samples, passes=passes, **earlier)))
                return self
            if job.data is None and samples:
                job.data = qcore.read_samples(samples, job.graph)
            job.recipe = replace(self.recipe, passes={**self.recipe.passes, **job.recipe.passes})
            job.run_through("transform")
            if self.quantization is None:
                self._adopt(job.graph, None)
            elif samples:
                self._take(qcore.finish(self._start(samples, model=job.graph)))
            else:
                log.warning("the passes changed the graph that the scales were for; calibrate again")
                self._adopt(job.graph, None)
        return self

    def _batch_size(self, feed: Mapping[str, Tensor]) -> int:
        name, tensor = next(iter(feed.items()))
        shape = self.graph.inputs[name].shape or ()
        return tensor.shape[shape.index("batch") if "batch" in shape else 0] if tensor.ndim else 1

    def _start(self, data: Any, **settings: Any) -> Job:
        usual: dict[str, Any] = {"recipe": self.recipe, "backend": self.backend, "registry": self._registry}
        device = None if self._device.type == "cpu" else self._device
        return qcore.start(settings.pop("model", None) or self.snapshot(), data, device=device, **usual | settings)

    def _calibrate(self, *, required: bool) -> None:
        """Run the recipe, if there are new samples, or if scales are required and there are none."""
        if not self._pending and not (required and self.quantization is None):
            return
        if not self._recording and self.recipe.activations.quantize and not self.recipe.activations.dynamic:
            raise InputError('the module is not calibrated: set its mode to "calibrate" and run it on some batches')
        self._pending = False  # or a bad sample would make every change of mode fail
        with own_autograd():
            self._take(qcore.finish(self._start(self._recording or None)))

    def _take(self, result: Result) -> None:
        self._adopt(result.graph, result.config)
        self.report = result.report
        for warning in result.report.get("warnings", ()):
            log.warning("%s", warning)

    def _adopt(self, graph: Graph, config: QuantConfig | None) -> None:
        self._install(graph, None if config is None else Grids.of(graph, config))
        self._write_source()

    def _install(self, graph: Graph, grids: Grids | None) -> None:
        self._regenerate(graph)
        self.register_module("quantization", None if grids is None else grids.to(self._device))
        self._layout = layouts.write(graph, self._source.bindings, grids, self.backend)
        if grids is None and self._mode == "quantized":
            self._mode = "float"

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, *arguments: Any) -> None:
        self._calibrate(required=False)
        super()._save_to_state_dict(destination, prefix, *arguments)
        if self._layout is not None:
            destination[f"{prefix}layout"] = self._layout.clone()

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *arguments: Any) -> None:
        own = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
        if "layout" in own and (self._layout is None or not torch.equal(own["layout"].cpu(), self._layout)):
            with own_autograd():
                self._load_layout(own)
        if "layout" in own:
            self._pending = False
        else:
            self._match_generated(state, own.keys(), prefix)
        tensors = {key: value for key, value in state.items() if key != f"{prefix}layout"}
        super()._load_from_state_dict(tensors, prefix, *arguments)

    def _match_generated(self, state: dict[str, Any], keys: Set[str], prefix: str) -> None:
        """The constants that lowering makes up are never trained, and another release may have made up others."""
        buffers, parameters = dict(self.named_buffers()), dict(self.named_parameters(remove_duplicate=False))
        for key in filter(_GENERATED.search, (keys ^ buffers.keys()) - parameters.keys()):
            if key in buffers:
                state[prefix + key] = buffers[key]
            else:
                del state[prefix + key]

    def _load_layout(self, state: dict[str, Tensor]) -> None:
        """Take the form of the module that a state_dict came from."""
        try:
            graph, grids, backend = layouts.read(state, self._registry)
        except InputError:
            raise
        except Exception as error:  # JSON, protobuf and torch each raise their own
            raise InputError(f'the "layout" of the state_dict is damaged: {failures.summary(error)}') from error
        if len({Notes.of(item).fingerprint or item.name for item in (graph, self.graph)}) > 1:
            raise InputError(f"the state_dict is that of another model than this {self.graph.name}")
        self.backend = backend
        graph.sources, graph.source_bytes = self.graph.sources, self.graph.source_bytes
        self._install(graph, grids)
        self._layout = state["layout"].to("cpu", copy=True)
        self._write_source()

    def extra_repr(self) -> str:
        return f"{self.graph.name}, mode={self._mode}, recipe={self.recipe.name}"
