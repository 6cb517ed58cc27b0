import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

import qcore


@dataclass(frozen=True)
class Perceptron:
    """Dense layers, as a JSON list of objects with a "weight" of [inputs, outputs] and a "bias"."""

    #: The operator between two layers.
    activation: Literal["Relu", "Tanh", "Sigmoid"] = "Relu"

    def load(self, source: Any, data: Any) -> qcore.Graph:
        path = Path(source).expanduser()
        layers = read_layers(path)
        width = len(layers[0][0])
        graph = qcore.Graph({"features": qcore.ValueType(torch.float32, ("batch", width))})
        value = "features"
        for index, (weight, bias) in enumerate(layers):
            if weight.shape != (width, len(bias)):
                raise qcore.InputError(
                    f'layer {index} of "{path}" has a weight of {list(weight.shape)}, not of {[width, len(bias)]}'
                )
            if index > 0:
                (value,) = graph.add(self.activation, [value]).outputs
            (value,) = graph.add("Gemm", [value, weight, bias], name=f"dense.{index}").outputs
            width = len(bias)
        graph.add("Identity", [value], ["scores"])
        graph.outputs["scores"] = qcore.ValueType(torch.float32, ("batch", width))
        graph.sources = (path,)
        return graph


def read_layers(path: Path) -> list[tuple[torch.Tensor, torch.Tensor]]:
    try:
        listed = json.loads(path.read_bytes())
        layers = [(torch.tensor(layer["weight"]).float(), torch.tensor(layer["bias"]).float()) for layer in listed]
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise qcore.InputError(f'"{path}" cannot be read as a list of layers: {error!r}') from error
    if not layers or any((weight.ndim, bias.ndim) != (2, 1) for weight, bias in layers):
        raise qcore.InputError(f'"{path}" needs at least one layer, each with a matrix as weight and a list as bias')
    return layers
