"""Each layer's float and integer values for one sample, to compare with a device bit by bit."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import qcore
from qcore.execute import full_precision
from qcore_analyze.errors.grids import per_tensor
from qcore_analyze.errors.sites import describe

#: The least peak that a row is divided by, as in the exported file.
_SMALLEST_PEAK = 1e-12


@full_precision()
def write_dump(job: qcore.Job, folder: Path) -> None:
    graph, config, exact = job.graph, job.config, job.executor(quantized=False)
    feed = qcore.read_samples(job.given[:1], graph, batch_size=1)[0]
    layers = {*job.layers(), *(graph[port.operation] for port, _ in config.items())}
    chains = {operation: config.fused(graph, operation) for operation in graph.walk() if operation in layers}
    fused = {member for chain in chains.values() for member in chain}
    tails = {head: [head, *chain][-1] for head, chain in chains.items() if head not in fused}
    wanted = {*tails, *tails.values()}
    floats, simulated = _record(exact, feed, wanted), _record(job.executor(), feed, wanted)

    # A model's names may be anything, and those in an archive become file names.
    _save(folder / "feed.npz", {f"input{at}": value for at, value in enumerate(feed.values())})
    entries: list[dict[str, str]] = []
    for head, tail in tails.items():
        if tail not in floats or tail not in simulated:  # the sample took another branch
            continue
        file = f"{len(entries):04}-{re.sub(r'[^A-Za-z0-9]+', '_', head.name).strip('_')[-80:]}.npz"
        arrays = _inputs(job, head, simulated[head][0]) | {"float": floats[tail][1]}
        arrays |= _output(config.output(tail), simulated[tail][1])
        _save(folder / file, arrays)
        about = {"name": head.name, "type": head.kind, "file": file, "value": tail.outputs[0]}
        entries.append(about | describe(job, head.name))
    index = {"inputs": list(feed), "layers": entries}
    (folder / "index.json").write_text(json.dumps(index, indent=2), encoding="utf-8")


def _record(
    executor: qcore.Executor, feed: Mapping[str, Any], wanted: set[qcore.Operation]
) -> dict[qcore.Operation, tuple[list[Any], Any]]:
    """The inputs and the first output of each operation; in a loop, those of its first turn."""
    seen: dict[qcore.Operation, tuple[list[Any], Any]] = {}

    def watch(operation: qcore.Operation, inputs: list[Any], outputs: list[Any]) -> None:
        if operation in wanted:
            seen.setdefault(operation, (inputs, outputs[0]))

    with torch.no_grad():
        executor.run(feed, watch=watch)
    return seen


def _inputs(job: qcore.Job, operation: qcore.Operation, inputs: list[Any]) -> dict[str, Any]:
    arrays: dict[str, Any] = {}
    layer = next(iter(job.executor().layers([operation])), None)
    for index, value in enumerate(inputs):
        if quantizer := job.config.input(operation, index):
            arrays |= _coded("weight" if layer and index == layer.layout.index else f"input{index}", quantizer, value)
    if layer is None or layer.layout.bias is None:
        return arrays
    bias, scale = job.config.bias(operation, layer.layout, layer.bias), job.config.bias_scale(operation, layer.layout)
    if bias is not None and scale is not None:
        return arrays | {"bias_codes": (bias / scale).round().to(torch.int32), "bias_scale": scale}
    return arrays if bias is None else arrays | {"bias": bias}


def _output(quantizer: qcore.Quantizer | None, value: Tensor) -> dict[str, Any]:
    return {"simulated": quantizer(value), **_coded("output", quantizer, value)} if quantizer else {"simulated": value}


def _coded(role: str, quantizer: qcore.Quantizer, value: Tensor) -> dict[str, Any]:
    arrays = {}
    if quantizer.spec.granularity == "row":
        arrays["peaks"] = value.abs().amax(-1, keepdim=True).clamp(min=_SMALLEST_PEAK)
        value = value / arrays["peaks"]
    quantizer = per_tensor(quantizer, *quantizer.spec.extremes(value))
    codes = quantizer.encode(value)
    assert quantizer.scale is not None
    zero_point = torch.zeros_like(quantizer.scale) if quantizer.zero_point is None else quantizer.zero_point
    # NumPy has no FP8, so those codes are their bits.
    arrays["codes"] = codes if quantizer.spec.kind == "int" else codes.view(torch.uint8)
    arrays |= {"scale": quantizer.scale, "zero_point": zero_point.to(torch.int32)}
    return {f"{role}_{part}": array for part, array in arrays.items()}


def _save(path: Path, values: Mapping[str, Any]) -> None:
    arrays: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, Tensor):
            value = (value.float() if value.dtype == torch.bfloat16 else value).detach().cpu().numpy()
        arrays[name] = value.astype(str) if value.dtype == object else value  # objects would be pickled
    np.savez(path, **arrays)
