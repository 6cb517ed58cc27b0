"""A kit for testing passes and backends: small graphs in a few lines, and checks against ONNX Runtime."""

from qcore.testing.builder import GraphBuilder
from qcore.testing.checks import (
    assert_keeps_function,
    assert_matches_runtime,
    run_in_runtime,
    run_pass,
    runtime_kernels,
    sqnr,
)
from qcore.testing.contract import check_backend

__all__ = [
    "GraphBuilder",
    "assert_keeps_function",
    "assert_matches_runtime",
    "check_backend",
    "run_in_runtime",
    "run_pass",
    "runtime_kernels",
    "sqnr",
]
