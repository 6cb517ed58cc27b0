"""Quantize neural networks. Names are imported on first use, so that importing this costs nothing."""

from importlib import import_module

#: Where each public name is. `__init__.pyi` says the same to type checkers.
_MODULES = {
    "builtin.accuracy.fidelity": "Fidelity compare",
    "builtin.accuracy.padding": "has_mask real_rows without_padding",
    "builtin.accuracy.scorecard": "Scorecard",
    "builtin.accuracy.search.search": "FormatSearch",
    "builtin.accuracy.sensitivity": "output_noise",
    "builtin.calibrate.channels": "ChannelMoments",
    "builtin.calibrate.migration": "LinearInput",
    "builtin.calibrate.learned": "LearnedQuantizer",
    "builtin.onnx.qdq": "QdqWriter",
    "builtin.onnx.quantized": "Lifted QdqReader",
    "builtin.onnx.shapes": "Shapes",
    "builtin.onnxruntime.session": "Session",
    "builtin.outputs.plan": "FilePlan atomic_write",
    "builtin.readers.images": "ImageOptions",
    "builtin.verify.timing": "time_export",
    "builtin.simplify.fixed_shapes": "with_fixed_shapes",
    "builtin.usercode": "load_function",
    "builtin.verify.report": "verify",
    "errors": "InputError first_line suggest",
    "execute.executor": "Executor",
    "builtin.frontier.frontier": "Frontier",
    "execute.precision": "full_precision",
    "execute.processes": "ProcessGroup Team",
    "execute.reading": "ReadRequest read_samples",
    "execute.samples": "Samples spread",
    "builtin.frontier.store": "Store",
    "files": "read_text read_toml",
    "graph.graph": "Graph",
    "graph.operation": "Body Operation ValueType",
    "graph.paging": "map_file release",
    "graph.reading": "from_onnx",
    "graph.tensors": "Nibbles",
    "graph.writing": "onnx_side_files to_onnx write_onnx",
    "pipeline.backend": "Backend",
    "pipeline.job": "Job",
    "pipeline.metric": "Metric",
    "pipeline.recipe": "Recipe load_recipe",
    "pipeline.report": "describe_outputs",
    "pipeline.result": "Result load_result",
    "pipeline.stages": "finish load quantize start",
    "plugin.hookspecs": "hookimpl",
    "plugin.registry": "Registry",
    "quant.config": "Port QuantConfig",
    "quant.costs": "Costs Work",
    "quant.formats": "NumberFormat",
    "quant.observer": "Observer",
    "quant.quantizer": "Quantizer",
    "quant.rules": "Format RequestedFormat Rule Wish weight_names",
    "quant.spec": "QuantSpec",
    "quant.target": "Target",
    "plugin.entries": (
        "BackendEntry CommandEntry FormatEntry FrontendEntry MetricEntry ObserverEntry OperatorEntry PassEntry "
        "ReaderEntry RecipeEntry ServiceEntry WeightInput"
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
