"""A folder as mlx-lm loads it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qcore import InputError, Runner, Samples
from qcore.errors import first_line
from qcore.pipeline import MissingRuntime, WrittenFile
from qcore_transformers.running import require_room

#: Tokens times weights. On Linux MLX has only the reference BLAS, and takes about half a minute for so many products.
_MOST_PRODUCTS_ON_CPU = 5e10


def lacks_family(settings: Mapping[str, Any]) -> bool:
    """Whether mlx-lm is installed, and has no code for a model with this config."""
    try:
        from mlx_lm.utils import _get_classes

        _get_classes(settings)
    except ImportError:
        return False
    except ValueError:
        return True
    return False


class InMlx(Runner):
    """It computes in float32. On a CPU the weights are unpacked first, as MLX's packed kernels are very slow there."""

    runtime = "mlx-lm"

    def __init__(self, file: WrittenFile) -> None:
        try:
            import mlx.core as mx
            from mlx_lm.utils import dequantize_model, load_model
        except ImportError as error:
            advice = 'pip install mlx-lm, or on Linux "mlx-lm[cpu]"'
            raise MissingRuntime(f"running the folder needs a package that is missing: {advice}") from error
        on_cpu = mx.default_device() == mx.cpu
        if on_cpu:
            require_room(file.graph, self.runtime)
        try:
            model, _ = load_model(file.path, lazy=True)
        except (OSError, ValueError, TypeError, KeyError, RuntimeError) as error:
            raise InputError(f'mlx-lm cannot load "{file.path}": {first_line(error)}') from error
        weights = file.graph.weight_bytes() / torch.float32.itemsize
        self._most_tokens = _MOST_PRODUCTS_ON_CPU / weights if on_cpu else math.inf
        model.set_dtype(mx.float32)
        self._model, self._array, self._path = dequantize_model(model) if on_cpu else model, mx.array, file.path

    def accepted(self, samples: Samples) -> Samples:
        if sum(feed["input_ids"].numel() for feed in samples) > self._most_tokens:
            raise MissingRuntime(
                f"mlx-lm loads it, but without a GPU is too slow for more than {self._most_tokens:,.0f} tokens of it"
            )
        return samples

    def run(self, feed: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """mlx-lm knows no padding, so each row runs alone and without its own."""
        tokens = feed["input_ids"].cpu()
        masks = feed.get("attention_mask", torch.ones_like(tokens)).cpu().bool()
        try:
            rows = [self._model(self._array(row[mask][None].numpy())) for row, mask in zip(tokens, masks, strict=True)]
            found = torch.cat([torch.from_numpy(np.array(row[0])) for row in rows])
        except (ValueError, RuntimeError) as error:
            raise InputError(f'mlx-lm cannot run "{self._path}": {first_line(error)}') from error
        logits = found.new_zeros(*tokens.shape, found.shape[-1])
        logits[masks] = found
        return {"logits": logits}

    def close(self) -> None:
        del self._model
