"""From a model, data and a recipe to a result: resolve, load, set up, run."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from qcore.errors import InputError, first_line
from qcore.execute.precision import full_precision
from qcore.execute.processes import ProcessGroup
from qcore.execute.reading import read_samples
from qcore.execute.samples import Divisible, Samples
from qcore.execute.screening import screen
from qcore.execute.splitting import choose_untouched, in_order, mixed
from qcore.graph.graph import Graph
from qcore.pipeline import checks, forecast
from qcore.pipeline.backend import (
    Screening,
    Variant,
    WithVariants,
    backend_entry,
    holds_variants,
    load_backend,
    plan_export,
)
from qcore.pipeline.job import Job
from qcore.pipeline.loading import load_graph
from qcore.pipeline.passes import Validating, build_pass
from qcore.pipeline.recipe import Recipe
from qcore.pipeline.request import PassChoice, RecipeChoice, Request
from qcore.pipeline.requirement import FEWEST_CHECKED
from qcore.pipeline.resolving import Resolved, resolve
from qcore.pipeline.result import Result
from qcore.plugin.entries import PassEntry
from qcore.plugin.registry import Registry
from qcore.progress import working_on
from qcore.quant.rules import check_rules, remember_origins


def quantize(
    model: Any,
    data: Any = None,
    recipe: RecipeChoice | None = None,
    backend: str | os.PathLike[str] | None = None,
    passes: Iterable[PassChoice] = (),
    **settings: Any,
) -> Result:
    """Quantize a model. The arguments are the fields of `Request`."""
    variants = variants_of(backend, settings.get("registry"))
    if not variants:
        return finish(start(model, data, recipe=recipe, backend=backend, passes=passes, **settings))
    plan = settings.get("plan")
    if plan and not holds_variants(plan.model, variants[0].backend, settings.get("registry") or Registry()):
        raise InputError(f'"{backend}" makes {len(variants)} files; give a folder as the output, ending in "/"')
    first = start(model, data, recipe=recipe, backend=variants[0].backend, passes=passes, **settings)
    jobs = [first, *(restart(first, first.recipe, variant.backend) for variant in variants[1:])]
    if plan:
        for job in jobs[1:]:
            plan_export(plan, job.backend, job.graph, job.recipe, job.registry)
    results = [_finish_variant(job, variant, first) for job, variant in zip(jobs, variants, strict=True)]
    results[0].others = results[1:]
    return results[0]


def variants_of(backend: str | os.PathLike[str] | None, registry: Registry | None) -> Sequence[Variant]:
    """The several files that a backend's options ask for, if they do."""
    writer = load_backend(backend, registry or Registry()) if backend else None
    return writer.variants if isinstance(writer, WithVariants) else ()


def _finish_variant(job: Job, variant: Variant, first: Job) -> Result:
    job.synthetic = first.synthetic
    if not variant.tuned:
        job.pending = [name for name in job.pending if job.registry.get(PassEntry, name).stage != "tune"]
    if job is not first:
        forecast.announce(job, job.pending, subject=f"Next, {job.backend}")
    return finish(job)


def restart(job: Job, recipe: Recipe, backend: str | None = None) -> Job:
    """A new job on the model and the samples of one on which no pass has run, without reading them again."""
    settings = {"device": job.device, "registry": job.registry, "distributed": job.team.size > 1}
    started = start(job.graph, job.given or None, recipe=recipe, backend=backend or job.backend, **settings)
    started.warnings = list(dict.fromkeys([*job.warnings, *started.warnings]))
    started.scorer = job.scorer
    return started


@full_precision()
def start(model: Any, data: Any = None, **settings: Any) -> Job:
    """Check every input, and give the job with all its passes pending. The arguments are those of `quantize`."""
    request = Request.of(model, data, settings)
    resolved = resolve(request)
    _refuse_early(request, resolved)
    with working_on("reading the model and the samples"):
        job, resolved = _load(request, resolved)
        _set_up(job, request, resolved)
    return job


@full_precision()
def finish(job: Job) -> Result:
    """Run the passes that are pending."""
    job.run_through("finalize")
    if job.data is None and job.earlier.get("passes") == job.history:
        return Result(job.graph, job.config, job.recipe, job.backend, job.earlier, job.registry)
    if job.team.size > 1:
        job = replace(job, team=ProcessGroup())  # only one process exports, so it measures by itself
    return Result(job.graph, job.config, job.recipe, job.backend, registry=job.registry, job=job)


def _refuse_early(request: Request, resolved: Resolved) -> None:
    """What can be told without the model, which may take minutes to read."""
    if request.plan:
        is_folder = holds_variants(request.plan.model, resolved.backend, resolved.registry)
        request.plan.describe_model(folder=is_folder or backend_entry(resolved.backend, resolved.registry).folder)
    for name in resolved.passes:
        build_pass(name, resolved.recipe.passes.get(name, {}), resolved.registry)
    if request.data is None and (request.min_sqnr is not None or request.judge):
        raise InputError("--min-sqnr and --judge cannot be checked without samples; give them with --data")
    if isinstance(resolved.writer, Screening):
        resolved.writer.validate(resolved.earlier or request.model, request.data, resolved.recipe)


def _load(request: Request, resolved: Resolved) -> tuple[Job, Resolved]:
    """A job with its graph and its samples; and the choices again, as a model may bring its own default recipe."""
    registry, device = resolved.registry, _device(request.device, request.distributed)
    # A frontend may take an example from the data, which a generator must then give again.
    data, preview = itertools.tee(request.data) if isinstance(request.data, Iterator) else (request.data, request.data)
    if request.collate_fn and isinstance(preview, Iterable) and not isinstance(preview, str):
        preview = map(request.collate_fn, preview)
    model = resolved.earlier or request.model
    options = dict(request.frontend_options)
    graph = load_graph(model, preview, request.frontend, registry, options, traced=resolved.needs_tracing)
    del preview  # or it would keep every batch
    if request.custom_ops:
        graph.custom_ops = tuple(str(Path(library).resolve()) for library in request.custom_ops)
    remember_origins(graph)

    job = Job(graph, resolved.recipe, resolved.writer.target, registry, device=device, backend=resolved.backend)
    for name, settings in resolved.load_passes.items():
        step = job.build_pass(name, **settings)
        if isinstance(step, Validating):
            step.validate(job)
        step.run(job)
    if job.graph.annotations.recipe and request.recipe is None and not resolved.earlier:
        resolved = resolve(replace(request, recipe=job.graph.annotations.recipe))
        job.recipe = resolved.recipe
    check_rules(job.graph, resolved.new_rules)
    job.executor(quantized=False).check()
    if data is not None:
        _read_samples(job, data, request)
    if job.graph.annotations.untraced_by and not isinstance(model, Graph):
        forecast.announce(job, resolved.passes)
    if job.recipe.quantizes and not resolved.continues:
        checks.check_finite(job)
    if data is not None:
        _try_samples(job)
    return job, resolved


def _read_samples(job: Job, data: Any, request: Request) -> None:
    job.data = read_samples(
        data,
        job.graph,
        limit=request.samples,
        batch_size=request.batch_size,
        steps=request.steps,
        collate_fn=request.collate_fn,
        images=request.images,
        reader=request.reader,
        weight_bits=job.recipe.weights.bits or job.target.weights.bits,
        registry=job.registry,
    )


def _try_samples(job: Job) -> None:
    assert job.data is not None
    job.warnings += job.data.warnings
    try:
        job.value_info()
    except InputError:  # a batch of 1 may be baked into the model though its input does not say so
        if max(job.data.sizes) == 1:
            raise
        job.data = _singly(job, job.data)
        job.value_info()
    job.graph.sources += tuple(Path(source).absolute() for source in job.data.sources)
    job.notes += job.data.notes
    job.given = job.data


def _singly(job: Job, samples: Samples) -> Samples:
    return read_samples(samples, job.graph, batch_size=1, registry=job.registry)


def _split_samples(job: Job) -> None:
    """Warn of samples that would mislead, and set some apart for the final measurement."""
    screening = screen(job.given, divide=_takes_smaller_feeds(job))
    job.warnings += screening.warnings
    job.graph.annotations.always_zero = screening.always_zero
    job.unusual, job.odd = screening.unusual, screening.odd
    job.data = mixed(job.given, screening.pieces)  # the length of texts is told from the first feed
    enough = partial(job.evaluator.enough_samples, fewest=FEWEST_CHECKED)
    apart = choose_untouched(screening.pieces, enough)
    job.data = mixed(job.given, [piece for piece in screening.pieces if piece.digest not in apart])
    job.untouched = in_order(job.given, [piece for piece in screening.pieces if piece.digest in apart])
    job.check_samples = enough(job.check_samples)
    if job.untouched and job.earlier.get("samples", 0) not in (0, job.given.size):  # the same ones are split alike
        job.notes.append("The saved run had another set of samples. Any of these that were in it are not untouched.")


def _takes_smaller_feeds(job: Job) -> bool:
    """The size of the user's batches may be baked into the model though its input does not say so."""
    first = job.given.batches[0]
    if first.size == 1 or not isinstance(first, Divisible) or first.kin is None:
        return True
    single, _ = next(iter(first.divided()))
    try:
        with torch.no_grad():
            job.executor(quantized=False).run(single.read())
    except InputError:
        return False
    return True


def _set_up(job: Job, request: Request, resolved: Resolved) -> None:
    job.pending = list(resolved.passes)
    job.notes += resolved.notes
    if resolved.earlier and resolved.continues:
        job.config, job.earlier = resolved.earlier.config.copy(), resolved.earlier.report
        job.details, job.history = dict(job.earlier["details"]), list(job.earlier["passes"])
    job.graph.sources += tuple(checks.named_paths(request, job))
    if request.plan:
        plan_export(request.plan, job.backend, job.graph, job.recipe, job.registry)
    job.evaluator.validate()
    if job.data and job.recipe.quantizes:
        _split_samples(job)
    for step in map(job.build_pass, job.pending):
        if isinstance(step, Validating):
            step.validate(job)
    if request.distributed:
        job.team = ProcessGroup.join()
        checks.check_same_work(job)
        if job.team.size > 1:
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
