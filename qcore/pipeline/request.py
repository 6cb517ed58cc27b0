"""All that a caller asks for, as it was given."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

import torch

from qcore.pipeline.plan import FilePlan
from qcore.pipeline.recipe import Recipe
from qcore.plugin.entries import PassEntry
from qcore.plugin.registry import Registry

PassChoice = str | PassEntry | tuple[str | PassEntry, Mapping[str, Any] | None]
RecipeChoice = str | os.PathLike[str] | Mapping[str, Any] | Recipe


@dataclass(frozen=True)
class Request:
    """The arguments of `quantize` and `start`. Any other keyword is an option of the frontend."""

    #: A path, a ModelProto, a `Graph`, an earlier result, or whatever a frontend accepts.
    model: Any
    #: A path, or any iterable of tensors, arrays, tuples or dicts.
    data: Any = None
    #: A name, a TOML file, a dict or a `Recipe`. By default the backend's own.
    recipe: RecipeChoice | None = None
    #: `NAME[:key=value,…]`. By default the one that writes the plan's output, or else the default backend.
    backend: str | os.PathLike[str] | None = None
    #: Each is `NAME[:key=value,…]`, a `PassEntry`, or a pair of either and its options. `(name, None)` leaves one out.
    passes: Iterable[PassChoice] = ()
    #: Patterns of layers to leave alone, by their name or their weight's.
    keep_float: Iterable[str] = ()
    #: Values to end the model at.
    outputs: Iterable[str] = ()
    #: In place of the recipe's floor for outputs, in dB.
    min_sqnr: float | None = None
    #: The metrics of some outputs, by pattern.
    judge: Mapping[str, str] | Iterable[str] = ()
    #: A folder of labels or a data set's YAML file, on which the written file and the float model are scored.
    labels: str | os.PathLike[str] | None = None
    #: Use a seeded spread of this many samples.
    samples: int | None = None
    #: Samples in a batch, where the model leaves it open.
    batch_size: int | None = None
    #: Take only this many items of an iterable.
    steps: int | None = None
    #: Turns each item of an iterable into the model's inputs.
    collate_fn: Callable[[Any], Any] | None = None
    #: The `ImageOptions` for a folder of images.
    images: Any = None
    #: `NAME[:key=value,…]`. By default the one that is surest of the model.
    frontend: str | None = None
    #: `NAME[:key=value,…]`. By default the one that is surest of the data.
    reader: str | None = None
    #: A torch device to compute on.
    device: torch.device | str | None = None
    #: Share the samples among the processes that torchrun started.
    distributed: bool = False
    #: ONNX Runtime libraries of custom operators.
    custom_ops: Iterable[str | os.PathLike[str]] = ()
    #: The outputs to check before the work.
    plan: FilePlan | None = None
    #: The plugins to use. By default all that are installed.
    registry: Registry | None = None
    frontend_options: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def keywords(cls) -> list[str]:
        """The names that are no frontend's options."""
        return [item.name for item in fields(cls) if item.name != "frontend_options"]

    @classmethod
    def of(cls, model: Any, data: Any, settings: Mapping[str, Any]) -> Request:
        """From the keywords of a call."""
        own = {name: value for name, value in settings.items() if name in cls.keywords()}
        if isinstance(own.get("passes"), Iterator):  # they may be read twice
            own["passes"] = list(own["passes"])
        others = {name: value for name, value in settings.items() if name not in own}
        return cls(model, data, **own, frontend_options=others)
