"""One output's entry in `--json`, and its line in the summary."""

from __future__ import annotations

import math
import re
import statistics
from typing import TYPE_CHECKING, Any

from qcore.pipeline.metric import Metric

if TYPE_CHECKING:
    from qcore.pipeline.requirement import Requirement

#: Only its name tells a matrix of features from one of scores.
_NOT_SCORES = re.compile("embed|hidden|pool|feat|box|state", re.IGNORECASE)


def make_row(requirement: Requirement) -> dict[str, Any]:
    sqnr, metric = requirement.sqnr, requirement.metric
    row: dict[str, Any] = {"name": requirement.name}
    if not sqnr.is_float:
        return row | {"agreement": round(sqnr.agreement, 4), "text": f"{sqnr.equal:,} of {sqnr.count:,} equal to float"}
    row |= {"sqnr_db": round(sqnr.overall, 2), "varying_db": round(sqnr.varying, 2)}
    row |= {"worst_part_db": round(sqnr.worst, 2), "floor_db": requirement.least_sqnr, "samples": len(sqnr.errors)}
    row["uncertainty_db"] = round(requirement.sqnr_doubt, 2)
    if _may_be_scores(requirement):
        row["top1_agreement"] = round(sqnr.same_top / sqnr.rows, 4)
    if requirement.has_task:
        row |= {"error": _finite(metric.mean), "tolerance": requirement.limit or metric.tolerance, **metric.figures()}
        row["error_uncertainty"] = _finite(requirement.error_doubt)
    if requirement.stream_steps:
        row["stream_steps"] = requirement.stream_steps
    row |= _by_sample(metric if requirement.has_task and metric.errors else sqnr)
    stands_alone = requirement.part_of is not None and requirement.judged
    return row | {"metric": "sqnr" if stands_alone else requirement.metric_name, "text": _text(requirement)}


def _may_be_scores(requirement: Requirement) -> bool:
    is_known = requirement.certain or not requirement.metric.judges
    return bool(requirement.sqnr.rows) and not is_known and not _NOT_SCORES.search(requirement.name)


def _text(requirement: Requirement) -> str:
    """Each figure that it is judged by, with its limit."""
    sqnr, metric, parts = requirement.sqnr, requirement.metric, []
    if requirement.has_task:
        limit = requirement.limit
        parts.append(metric.describe() + ("" if limit is None else f" (limit {metric.show(limit)})"))
    elif _may_be_scores(requirement):
        parts.append(f"top-1 agrees on {sqnr.same_top:,} of {sqnr.rows:,}")
    if not requirement.by_task:
        floor = requirement.least_sqnr
        doubt = f"±{requirement.sqnr_doubt:.1f}; " if len(sqnr.errors) > 1 else ""
        parts.append(sqnr.describe() + ("" if floor is None else f" ({doubt}floor {floor:g})"))
    text = "; ".join(parts)
    return f"{text}, over a stream of {requirement.stream_steps} steps" if requirement.streamed else text


def _by_sample(metric: Metric) -> dict[str, Any]:
    errors = metric.errors
    if len(errors) < 2 or not any(errors.values()):
        return {}
    worst, typical = max(errors, key=errors.__getitem__), statistics.median(errors.values())
    return {
        "typical_error": _finite(typical),
        "worst_error": _finite(errors[worst]),
        "worst_sample": worst,
        "detail": f"Typical sample {metric.show(typical)}, worst {metric.show(errors[worst])} (sample {worst})",
    }


def _finite(number: float) -> float | None:
    """JSON has no infinity."""
    return float(f"{number:.4g}") if math.isfinite(number) else None
