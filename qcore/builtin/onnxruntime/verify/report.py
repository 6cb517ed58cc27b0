"""All the checks on one file, as JSON data."""

from __future__ import annotations

import os
import tempfile
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, get_args

from tqdm import tqdm

from qcore.builtin.onnx.frontend import OnnxFrontend
from qcore.builtin.onnxruntime.session import Libraries, Session, as_arrays
from qcore.builtin.onnxruntime.verify import hazards, speed
from qcore.builtin.onnxruntime.verify.kernels import Mode, find_layers
from qcore.builtin.onnxruntime.verify.model import QuantizedFile
from qcore.builtin.onnxruntime.verify.outputs import compare_outputs
from qcore.builtin.onnxruntime.verify.steps import compare_layers
from qcore.builtin.readers.images import ImageOptions
from qcore.errors import InputError, listing
from qcore.execute.reading import read_samples
from qcore.execute.samples import Samples
from qcore.files import model_files
from qcore.pipeline import stages
from qcore.pipeline.backend import load_backend
from qcore.plugin.entries import FrontendEntry
from qcore.plugin.registry import Registry, surest

_TIMED_SAMPLES = 3


def verify(
    original: str | os.PathLike[str],
    quantized: str | os.PathLike[str],
    data: Any,
    *,
    min_sqnr: float = 10.0,
    backend: str | None = None,
    samples: int | None = None,
    batch_size: int | None = None,
    images: ImageOptions | None = None,
    custom_ops: Libraries = (),
    registry: Registry | None = None,
) -> dict[str, Any]:
    """Compare a file with the float model that it was made from. It has passed if "failures" is empty."""
    registry, custom_ops = registry or Registry(), list(custom_ops)
    if (frontend := surest(registry.entries(FrontendEntry), original)) and frontend.name != "onnx":
        reading: dict[str, Any] = {"samples": samples, "batch_size": batch_size, "images": images}
        shared: dict[str, Any] = {"custom_ops": custom_ops, "registry": registry}
        job = stages.start(original, data, recipe="float", **reading, **shared)
        with tempfile.TemporaryDirectory() as scratch:  # the runtime takes the original as ONNX too
            stages.finish(job).export(converted := Path(scratch, "float.onnx"))
            return verify(converted, quantized, job.samples, min_sqnr=min_sqnr, backend=backend, **shared)
    original, quantized = Path(original).expanduser(), Path(quantized).expanduser()
    own_check = getattr(load_backend(backend, registry), "verify", None) if backend else None
    graph = OnnxFrontend().load(original)
    report: dict[str, Any] = {"runtime": "onnxruntime", "outputs": [], "notes": [], "warnings": []}
    report["bytes_before"] = sum(file.stat().st_size for file in set(graph.sources))
    feeds = read_samples(data, graph, limit=samples, batch_size=batch_size, images=images, registry=registry)
    singles = read_samples(feeds, graph, batch_size=1)
    reference = Session(original, custom_ops=custom_ops)
    try:
        reference.run(feeds[0])
    except InputError:  # a batch of 1 may be baked into the model, though its input does not say so
        feeds = singles
        reference.run(feeds[0])
    report["samples"] = feeds.size
    report["notes"] += feeds.notes

    if own_check and not quantized.exists():
        raise InputError(f'the model "{quantized}" does not exist')
    verdict = own_check(original, quantized, feeds) if own_check else {}
    report["broken_rules"] = list(verdict.get("broken_rules", ()))
    notes = verdict.get("notes", ())
    report["notes"] += [notes] if isinstance(notes, str) else notes
    results: Iterable[Mapping[str, Any]] | None = verdict.get("outputs") or None
    if results is not None:
        report["runtime"] = verdict.get("runtime", backend)
    try:
        file = QuantizedFile(quantized, custom_ops, registry)
        file.check_interface(graph)
        session = Session(quantized, custom_ops=custom_ops)
        report |= _inspect(file, reference, session, singles.subset(_TIMED_SAMPLES))
        results = map(file.decode, results or (session.run(file.encode(feed)) for feed in feeds))
    except InputError as error:
        if results is None and not report["broken_rules"]:
            raise
        report["notes"].append(f"Speed and kernels were not checked: {error}.")  # the file is another runtime's
        report["bytes_after"] = sum(part.stat().st_size for part in model_files(quantized))
    if results is not None:
        expected = map(reference.run, tqdm(feeds, desc="verifying", disable=None, leave=False))
        report["outputs"] = compare_outputs(zip(expected, results, strict=True))
    if backend and not own_check:
        report["notes"].append(f'The backend "{backend}" has no checks of its own.')
    if report["outputs"] and not any("sqnr_db" in output for output in report["outputs"]):
        report["notes"].append("No output is a float tensor, so the floor on SQNR checks nothing.")
    report["failures"] = [*_below(report["outputs"], min_sqnr), *report["broken_rules"]]
    return report | {"passed": not report["failures"]}


def _below(outputs: list[dict[str, Any]], floor: float) -> list[str]:
    return [
        ("" if output["sqnr_db"] < floor else "a small-valued part of ")
        + f'"{output["name"]}" has {output["sqnr_db" if output["sqnr_db"] < floor else "worst_part_db"]:.1f} dB, '
        + f"below the floor of {floor:g} dB"
        for output in outputs
        if output.get("worst_part_db", floor) < floor
    ]


def _inspect(file: QuantizedFile, reference: Session, session: Session, singles: Samples) -> dict[str, Any]:
    """Everything but fidelity: size, speed, kernels, and the ways in which a kernel can be wrong."""
    session.run(file.encode(singles[0]))  # a failure is reported here, as the timed calls are bare
    calls = [
        (partial(reference.native.run, None, as_arrays(feed)), partial(session.native.run, None, as_arrays(coded)))
        for feed, coded in zip(singles, map(file.encode, singles), strict=True)
    ]
    timing, layers = speed.measure(calls), find_layers(file)
    counts = Counter(layer.mode for layer in layers)
    saturating, mistakes = hazards.saturating(file, layers), hazards.mistakes(file, layers)
    warnings = list(mistakes)
    if saturating:
        warnings.append(
            f"the int8 weights of {listing(saturating, 3)} can saturate on x86 CPUs without VNNI, and give wrong "
            "numbers there: two neighbours sum past ±128"
        )
    if timing["speedup"] < speed.SLOWER:
        warnings.append(f"the file is slower than float: {speed.why_slower(layers, timing['float_ms'])}")
    exactness: dict[str, Any] = {"checked": 0, "first_mismatch": None}
    try:
        gaps = compare_layers(file, singles[0])
    except InputError as error:
        exactness["skipped"] = str(error)
    else:
        exactness["checked"] = len(gaps)
        if gap := next((gap for gap in gaps if gap.steps > 1), None):
            exactness["first_mismatch"] = {"layers": list(gap.layers), "value": gap.value, "steps": round(gap.steps, 1)}
            warnings.append(
                f"{' or '.join(gap.layers[:4])} is the first layer that the runtime computes wrongly here: "
                f"{gap.steps:.3g} steps from exact arithmetic on the same inputs"
            )
    return {
        "bytes_after": file.size,
        **timing,
        "timed_batch": max(singles.sizes),
        "kernels": {mode: counts[mode] for mode in get_args(Mode)},
        "layers": [
            {"name": layer.operation.name, "type": layer.operation.type, "mode": layer.mode, "reason": layer.reason}
            for layer in layers
        ],
        "saturating": saturating,
        "mistakes": mistakes,
        "exactness": exactness,
        "warnings": warnings,
    }
