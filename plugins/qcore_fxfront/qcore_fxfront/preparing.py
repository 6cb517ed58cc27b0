"""The two ways to a quantizable module: from the user's module, and from a finished quantization."""

from __future__ import annotations

import itertools
import logging
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from torch import nn

import qcore
from qcore import Graph, InputError, Registry, Result
from qcore.errors import suggest
from qcore.pipeline import load_recipe
from qcore_fxfront import dropouts, failures, training
from qcore_fxfront import relu6 as forms
from qcore_fxfront.capture import Dynamic, capture, private_copy
from qcore_fxfront.capture.calls import Call
from qcore_fxfront.checkpoints import Checkpoint, load_weights
from qcore_fxfront.notes import Notes
from qcore_fxfront.quantizable import Quantizable, own_autograd

log = logging.getLogger(__name__)

Relu6 = Literal["keep", "bounded", "relu"]
Folder = str | os.PathLike[str] | None


def prepare(
    module: nn.Module,
    example_inputs: Any,
    *,
    folder: Folder = None,
    state_dict: Checkpoint | None = None,
    recipe: Any = "int8",
    fuse: bool = True,
    relu6: Relu6 = "keep",
    device: torch.device | str | None = None,
    backend: str = "onnxruntime",
    keep_float: Iterable[str] = (),
    dynamic: Dynamic = "auto",
    registry: Registry | None = None,
) -> tuple[Quantizable, Graph]:
    """Capture a copy of a module, and return a new one in "float" mode with the graph that stays connected to it.

    With a `folder`, `<ClassName>.py` and its weights are written there. `state_dict` is loaded into the copy. `fuse`
    folds BatchNorm into the layer before it. `device` is the module's own unless given.

    - The new module starts in the train or eval mode of yours.
    - The written source runs without your class. It imports this plugin only for a structured output, or an operator
      that torch has no function for. A file of your own is not overwritten.
    - `state_dict` is a dict, or a safetensors or torch file, which is read with `weights_only`. Wrappers and prefixes
      such as `module.` are removed, and missing or extra keys are named.
    - `relu6="bounded"` lets equalization cross a ReLU6. `"relu"` swaps it, which changes the function.
    - Layers without weights that act only in training, such as stochastic depth, work as in the original, though the
      written source has `nn.Identity` there.
    """
    if not isinstance(module, nn.Module):
        raise InputError(f"prepare takes an nn.Module, not a {type(module).__name__}")
    for name, value, choices in (("relu6", relu6, get_args(Relu6)), ("dynamic", dynamic, get_args(Dynamic))):
        if value not in choices:
            raise InputError(f'{name} cannot be "{value}"{suggest(str(value), choices)}')
    registry = registry or Registry()
    chosen = load_recipe(recipe, registry)
    own = (tensor.device for tensor in itertools.chain(module.parameters(), module.buffers()))
    device = _usable(next(own, "cpu") if device is None else device)
    with own_autograd():
        twin = private_copy(module)
        if state_dict is not None:
            load_weights(twin, state_dict)
        call = Call.from_example(twin, example_inputs)
        own_layers = training.set_aside_training_layers(twin, call)
        graph = capture(twin, example_inputs, dynamic=dynamic)
        training.warn_of_differences(twin, call)
        if Notes.of(graph).traced:
            log.warning("as %s was traced, it will train without Dropout and without any detach", graph.name)
        dropouts.stand_for(graph, own_layers)
        dropouts.strip(graph)
        job = qcore.start(graph, recipe="float", backend=backend, keep_float=keep_float, registry=registry)
        # A name has been checked now, and may belong to an operation that is folded away later.
        chosen = chosen.with_rules(*(replace(rule, optional=True) for rule in job.recipe.rules))
        if fuse:
            job.run_pass("fold-batchnorm")
        if relu6 == "bounded":
            forms.as_bounded(job.graph)
        elif relu6 == "relu" and (count := forms.as_relu(job.graph)):
            log.warning("swapped %d ReLU6 for ReLU, which changes the outputs wherever one exceeded 6", count)
        job.graph.prune()
        chosen = chosen if fuse else chosen.with_pass("fold-batchnorm", None)
        quantizable = Quantizable(
            job.graph, chosen, job.backend, folder=_path(folder), registry=registry, own_layers=own_layers
        )
        frozen = {name for name, weight in twin.named_parameters() if not weight.requires_grad}
        for name, weight in quantizable.named_parameters():
            weight.requires_grad_(name not in frozen)
        quantizable.to(device).train(module.training)
    if hooked := [name for name, weight in module.named_parameters() if weight._backward_hooks]:
        log.warning('the gradient hook of "%s" is not copied; register it on the new module', '", "'.join(hooked))
    # A BatchNorm that the user froze inside a training module stays frozen.
    modes = {path: layer.training for path, layer in module.named_modules()}
    for path, layer in quantizable.named_modules():
        layer.training = modes.get(path, layer.training)
    log.debug("prepared %s", quantizable.graph)
    return quantizable, quantizable.graph


def to_module(result: Result, *, folder: Folder = None, device: torch.device | str | None = None) -> Quantizable:
    """What `qcore.quantize` returned, as a module in "quantized" and eval mode. The result is left as it is."""
    if not isinstance(result, Result):
        raise InputError(f"to_module takes the result of qcore.quantize, not a {type(result).__name__}")
    with own_autograd():
        quantizable = Quantizable(result.graph, result.recipe, result.backend, registry=result.registry).eval()
        quantizable.folder = _path(folder)
        quantizable._take(result)
        quantizable.mode = "quantized"
        return quantizable.to(_usable(device or "cpu"))


def _path(folder: Folder) -> Path | None:
    return None if folder is None else Path(folder).expanduser().absolute()


def _usable(device: torch.device | str) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:  # torch asserts when it is built without the device
        raise InputError(f'the device "{device}" cannot be used: {failures.summary(error)}') from error
