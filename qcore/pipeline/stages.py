"""From a model, data and a recipe to a result."""

from __future__ import annotations

import dataclasses
import inspect
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from qcore.errors import InputError, first_line, suggest
from qcore.execute.precision import full_precision
from qcore.execute.processes import ProcessGroup
from qcore.execute.reading import read_samples
from qcore.files import sources_of
from qcore.graph.graph import CUSTOM_OPS, Graph
from qcore.graph.tensors import digest
from qcore.pipeline import saved
from qcore.pipeline.backend import backend_entry, load_backend, plan_export
from qcore.pipeline.endings import backend_to_write
from qcore.pipeline.job import Job
from qcore.pipeline.plan import FilePlan
from qcore.pipeline.recipe import Recipe, load_recipe
from qcore.pipeline.report import make_report
from qcore.pipeline.result import Result, load_result
from qcore.plugin import options
from qcore.plugin.entries import STAGES, FrontendEntry, PassEntry
from qcore.plugin.registry import Registry, surest
from qcore.quant.rules import FLOAT, Rule, check_rules, remember_origins
from qcore.quant.target import Target

#: What every recipe that quantizes needs, whether or not it lists them.
_ESSENTIAL = ("widen-float16", "place", "calibrate")
#: The first opset with scales per channel. Converting before any pass lets all of them see the final operators.
_WORKING_OPSET = 13

PassChoice = str | PassEntry | tuple[str | PassEntry, Mapping[str, Any] | None]
RecipeChoice = str | os.PathLike[str] | Mapping[str, Any] | Recipe


@full_precision()
def load(
    model: Any, *, data: Any = None, frontend: str | None = None, registry: Registry | None = None, **settings: Any
) -> Graph:
    """Read a model through the frontend that is surest of it, or through `frontend`, as `NAME[:key=value,…]`.

    The other keywords are that frontend's options.
    """
    if isinstance(model, Graph | Result) or saved.is_run(model):
        _check_keywords(settings, [])
        source = load_result(model, registry=registry) if saved.is_run(model) else model
        return (source if isinstance(source, Graph) else source.graph).copy()
    registry, (name, written) = registry or Registry(), options.parse(frontend or "")
    entry = registry.get(FrontendEntry, name) if name else surest(registry.entries(FrontendEntry), model)
    if entry is None:
        hint = "; PyTorch modules need the package qcore-fxfront" if isinstance(model, torch.nn.Module) else ""
        raise InputError(f"no frontend reads a {type(model).__name__}{hint}")
    cls = entry.load()
    _check_keywords(
        settings, [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    )
    graph: Graph = options.build(cls, written | settings, f'the frontend "{entry.name}"').load(model, data)
    files = [Path(file) for file in dict.fromkeys(graph.sources) if Path(file).is_file()]
    graph.source_bytes = graph.source_bytes or max(sum(file.stat().st_size for file in files), graph.weight_bytes())
    graph.sources = (*graph.sources, *(file.absolute() for file in sources_of(model, graph.sources)))
    return graph


def _check_keywords(given: Iterable[str], of_frontend: list[str]) -> None:
    for keyword in given:
        if keyword.replace("-", "_") not in of_frontend:
            known = [*list(inspect.signature(start).parameters)[:-1], *of_frontend]
            raise InputError(f'there is no argument "{keyword}"{suggest(keyword, known)}')


@full_precision()
def start(
    model: Any,
    data: Any = None,
    *,
    recipe: RecipeChoice | None = None,
    backend: str | os.PathLike[str] | None = None,
    passes: Iterable[PassChoice] = (),
    keep_float: Iterable[str] = (),
    outputs: Iterable[str] = (),
    min_sqnr: float | None = None,
    judge: Mapping[str, str] | Iterable[str] = (),
    samples: int | None = None,
    batch_size: int | None = None,
    steps: int | None = None,
    collate_fn: Callable[[Any], Any] | None = None,
    images: Any = None,
    frontend: str | None = None,
    reader: str | None = None,
    device: torch.device | str | None = None,
    distributed: bool = False,
    custom_ops: Iterable[str | os.PathLike[str]] = (),
    plan: FilePlan | None = None,
    registry: Registry | None = None,
    **frontend_options: Any,
) -> Job:
    """Check every input, and set up a job on which no pass has run yet. The arguments are those of `quantize`."""
    registry = (registry or Registry()).copy()
    earlier = load_result(model, registry=registry) if saved.is_run(model) else model
    earlier = earlier if isinstance(earlier, Result) else None
    plan, usual = plan or FilePlan(), earlier.backend if earlier else "onnxruntime"
    if plan.model is None:
        backend = os.fspath(backend or usual)
    else:
        backend = backend_to_write(plan.model, os.fspath(backend or ""), usual, registry)
        plan.describe_model(folder=backend_entry(backend, registry).folder)
    writer = load_backend(backend, registry)
    target = writer.target
    if earlier and recipe is None:
        chosen = earlier.recipe
    else:
        chosen = load_recipe(backend_entry(backend, registry).recipe if recipe is None else recipe, registry)
    if target.weight_only and not chosen.activations.pinned:
        chosen = replace(chosen, activations=FLOAT)
    if target.fixed_graph:
        rewrites = {entry.name for entry in registry.entries(PassEntry) if entry.stage == "prepare"}
        chosen = replace(chosen, passes={name: given for name, given in chosen.passes.items() if name not in rewrites})
    chosen, asked = _with_passes(chosen, passes, registry)
    if patterns := (keep_float,) if isinstance(keep_float, str) else tuple(keep_float):
        chosen = chosen.with_rules(Rule(patterns, weights=FLOAT, activations=FLOAT, reason="kept float on request"))
    chosen = chosen if min_sqnr is None else replace(chosen, min_sqnr=min_sqnr, by_task=False)
    chosen = chosen.with_judge(judge)
    if (target.whole_graph or "fix-shapes" in target.passes) and getattr(images, "input_shape", None):
        chosen = chosen.with_pass("fix-shapes", {"input_shape": images.input_shape})
    _check_recipe(chosen, target)
    job = Job(Graph(), chosen, target, registry, device=_device(device, distributed), backend=backend)
    late = all(name in chosen.passes and registry.get(PassEntry, name).stage in STAGES[-2:] for name in asked)
    same_aims = recipe is None and not (patterns or outputs or judge) and min_sqnr is None
    if earlier and same_aims and late and backend == earlier.backend:
        job.config, job.pending = earlier.config.copy(), _ordered(asked, registry)
        job.details, job.history = dict(earlier.report["details"]), list(earlier.report["passes"])
        job.earlier = earlier.report
    else:  # the steps back of an earlier run are decided afresh
        essential = [name for name in _ESSENTIAL if chosen.quantizes and registry.find(PassEntry, name)]
        job.pending = _ordered(list(dict.fromkeys([*chosen.passes, *essential, *target.passes])), registry)
        job.recipe = replace(chosen, rules=tuple(rule for rule in chosen.rules if not rule.automatic))
    built = [job.build_pass(name) for name in job.pending]
    if callable(validate := getattr(writer, "validate", None)):
        validate(earlier or model, data, chosen)

    # A frontend may take an example from the data, which a generator must then give again.
    data, preview = itertools.tee(data) if isinstance(data, Iterator) else (data, data)
    if collate_fn and isinstance(preview, Iterable) and not isinstance(preview, str):
        preview = map(collate_fn, preview)
    job.graph = load(earlier or model, data=preview, frontend=frontend, registry=registry, **frontend_options)
    del preview  # or it would keep every batch
    if libraries := [str(Path(library).resolve()) for library in custom_ops]:
        job.graph.metadata[CUSTOM_OPS] = libraries
    if outputs and (end_at := registry.service("end-at")):
        end_at(job.graph, outputs)
    remember_origins(job.graph)
    check_rules(job.graph, chosen.rules[len(earlier.recipe.rules) if earlier and recipe is None else 0 :])
    job.executor(quantized=False).check()
    if data is not None:
        reading: dict[str, Any] = {"limit": samples, "steps": steps, "collate_fn": collate_fn, "images": images}
        job.data = read_samples(data, job.graph, batch_size=batch_size, reader=reader, registry=registry, **reading)
        _try_first_batch(job)
        job.graph.sources += tuple(Path(source).absolute() for source in job.data.sources)
        job.notes += job.data.notes
    elif "place" in job.pending and _has_static_ranges(job):
        job.samples  # noqa: B018  (it raises, before any work)
    job.graph.sources += (*_existing([model, data, *libraries]), *_named_files(job, [frontend, reader]))
    plan_export(plan, backend, job.graph, registry)
    job.judge.validate()
    for step in built:
        if callable(validate := getattr(step, "validate", None)):
            validate(job)
    opset = max(job.graph.opset, _WORKING_OPSET if chosen.quantizes else 0, target.min_opset)
    opset = min(opset, target.max_opset or opset)
    if opset != job.graph.opset and (convert := registry.service("opset-conversion")):
        job.graph = convert(job.graph, opset)
    if distributed:
        _join(job)
    return job


@full_precision()
def finish(job: Job) -> Result:
    """Run the passes that are pending, and measure the outcome."""
    job.run_through("finalize")
    singles = read_samples(job.data[:1], job.graph, batch_size=1, registry=job.registry).batches if job.data else [None]
    return Result(job.graph, job.config, job.recipe, job.backend, make_report(job), job.registry, singles[0])


def quantize(
    model: Any,
    data: Any = None,
    recipe: RecipeChoice | None = None,
    backend: str | os.PathLike[str] | None = None,
    passes: Iterable[PassChoice] = (),
    **settings: Any,
) -> Result:
    """Quantize a model: a path, a ModelProto, a `Graph`, an earlier result, or whatever a frontend accepts.

    `data` is a path, or any iterable of tensors, arrays, tuples or dicts. `backend` is "onnxruntime" unless given, and
    `recipe` the backend's own, mostly "int8". A pass is `NAME[:key=value,…]`, a `PassEntry`, or a pair of either and
    its options. The other keywords are those of `start`.
    """
    return finish(start(model, data, recipe=recipe, backend=backend, passes=passes, **settings))


def _named_files(job: Job, choices: list[str | None]) -> list[Path]:
    """The files that the recipe and the options name. A folder may be one that a pass writes to."""
    values = [value for settings in job.recipe.passes.values() for value in settings.values()]
    for name, settings in map(options.parse, filter(None, [job.backend, *job.recipe.judge.values(), *choices])):
        values += [name, *settings.values()]
    return [*job.recipe.sources, *(path for path in _existing(values) if path.is_file())]


def _existing(values: Iterable[Any]) -> list[Path]:
    """Those of any values that are paths of something."""
    paths = []
    for value in values:
        with suppress(OSError, RuntimeError):  # text that is too long for a path, or starts as "~nobody" does
            if isinstance(value, str | os.PathLike) and value and Path(value).expanduser().exists():
                paths.append(Path(value).expanduser().absolute())
    return paths


def _check_recipe(recipe: Recipe, target: Target) -> None:
    if recipe.min_sqnr is not None and not math.isfinite(recipe.min_sqnr):
        raise InputError(f"the floor must be a finite number of dB, not {recipe.min_sqnr}")
    if not recipe.quantizes and (recipe.activations.quantize or target.integer_io):
        raise InputError(f'the recipe "{recipe.name}" keeps weights in float, so it cannot have integer activations')
    if recipe.weights.quantize:
        target.require(recipe.weights.spec(target.weights), "weights")
    if recipe.activations.quantize:
        target.require(recipe.activations.spec(target.activations), "activations")


def _has_static_ranges(job: Job) -> bool:
    formats = [job.recipe.activations, *(requested.activations for requested in job.requested_formats().values())]
    return any(format.quantize and not format.dynamic for format in formats)


def _with_passes(recipe: Recipe, passes: Iterable[PassChoice], registry: Registry) -> tuple[Recipe, list[str]]:
    asked = []
    choices = passes.items() if isinstance(passes, Mapping) else passes or ()
    for choice in [passes] if isinstance(passes, str | PassEntry | type) else choices:
        named, settings = choice if isinstance(choice, tuple | list) and len(choice) == 2 else (choice, {})
        if not (isinstance(named, str | PassEntry) and isinstance(settings, Mapping | None)):
            raise InputError(f"a pass is a name, a PassEntry, or a pair of either and its options; not {choice!r}")
        if isinstance(named, PassEntry):
            registry.register(named, named.name)
            if registry.get(PassEntry, named.name) != named:
                raise InputError(f'a built-in pass is called "{named.name}" already; choose another name')
        name, written = (named.name, {}) if isinstance(named, PassEntry) else options.parse(named)
        registry.get(PassEntry, name)
        if settings is None and name in _ESSENTIAL:
            raise InputError(f'the pass "{name}" cannot be left out; the recipe "float" quantizes nothing')
        recipe = recipe.with_pass(name, None if settings is None else {**written, **settings})
        asked.append(name)
    return recipe, list(dict.fromkeys(asked))


def _ordered(names: Sequence[str], registry: Registry) -> list[str]:
    """By stage, then by `after` and `before`, then as asked for."""
    waiting = sorted((registry.get(PassEntry, name) for name in names), key=lambda entry: STAGES.index(entry.stage))
    order = []
    while waiting:
        peers = [entry for entry in waiting if entry.stage == waiting[0].stage]
        free = [e for e in peers if not any(other.name in e.after or e.name in other.before for other in peers)]
        if not free:
            raise InputError(f"the passes {', '.join(entry.name for entry in peers)} each ask to run after another")
        order.append(free[0].name)
        waiting.remove(free[0])
    return order


def _join(job: Job) -> None:
    """Meet the other processes, and make sure that each was given the same work."""
    job.team = ProcessGroup.join()
    ends = [*job.data[:1], *job.data[-1:]] if job.data else []
    work = {
        "model": (
            [(operation.name, operation.kind) for operation in job.graph.walk()],
            [digest(tensor[(slice(4),) * tensor.ndim]) for tensor in job.graph.constants.values()],
        ),
        "recipe and backend": (job.pending, job.recipe.to_dict(), job.backend),
        "samples, in the same order": (
            job.data.sizes if job.data else [],
            [digest(value) for feed in ends for value in feed.values() if isinstance(value, torch.Tensor)],
        ),
    }
    first, *others = job.team.gather(work)
    for part in (part for part in work if any(other[part] != first[part] for other in others)):
        raise InputError(f"every process must be given the same {part}; qcore shares the samples out itself")
    if others:
        job.notes.append(f"{job.team.size} processes shared the samples.")


def _device(name: torch.device | str | None, distributed: bool) -> torch.device | None:
    try:
        if name is None:
            return None
        if distributed and str(name) == "cuda":
            name = f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % max(torch.cuda.device_count(), 1)}"
        trial = torch.zeros(1, device=name)
        trial.cpu()  # the meta device holds no values
        return trial.device
    except (RuntimeError, AssertionError, ImportError) as error:  # torch asserts when it is built without the device
        raise InputError(f'the device "{name}" cannot be used: {first_line(error)}') from error


def _try_first_batch(job: Job) -> None:
    """Fall back on single samples where a batch of 1 is baked into the model though its input does not say so."""
    assert job.data is not None
    try:
        job.value_info()
    except InputError:
        if max(job.data.sizes) == 1:
            raise
        job.data = read_samples(job.data, job.graph, batch_size=1, registry=job.registry)
        job.value_info()
