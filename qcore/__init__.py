"""Quantize neural networks. Names are imported on first use, so that importing this costs nothing."""

from importlib import import_module

#: Where each public name is. `__init__.pyi` says the same to type checkers.
_MODULES = {
    "pipeline.plan": "FilePlan",
    "builtin.readers.images": "ImageOptions",
    "builtin.verify.report": "verify",
    "errors": "InputError",
    "execute.block": "Block",
    "execute.executor": "Executor",
    "execute.layer": "Layer",
    "execute.reading": "ReadRequest read_samples",
    "execute.samples": "Samples",
    "graph.graph": "Graph",
    "graph.operation": "Operation ValueType",
    "pipeline.backend": "Backend",
    "pipeline.job": "Job",
    "pipeline.metric": "Metric",
    "pipeline.recipe": "Recipe",
    "pipeline.result": "Result load_result",
    "pipeline.runner": "Runner",
    "pipeline.loading": "Frontend load",
    "pipeline.passes": "Pass",
    "pipeline.stages": "finish quantize start",
    "plugin.hookspecs": "hookimpl",
    "plugin.registry": "Registry",
    "quant.config": "QuantConfig",
    "quant.formats": "NumberFormat",
    "quant.observer": "Observer",
    "quant.quantizer": "Quantizer",
    "quant.spec": "QuantSpec",
    "quant.target": "Target",
    "plugin.entries": (
        "BackendEntry CommandEntry FormatEntry FrontendEntry MetricEntry ObserverEntry OperatorEntry PassEntry "
        "ReaderEntry RecipeEntry WeightInput"
    ),
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names.split()}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'qcore' has no attribute '{name}'")
    return getattr(import_module(f"qcore.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
