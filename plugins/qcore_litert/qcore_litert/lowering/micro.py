"""What a finished program needs to give the same codes in TFLite Micro as in LiteRT."""

from __future__ import annotations

import math

import torch

from qcore_litert.file.program import Program, constant, integers

_POINTWISE = {"padding": "VALID", "strideH": 1, "strideW": 1, "dilationHFactor": 1, "dilationWFactor": 1}


def convolve_matrices(program: Program) -> None:
    """Write each int8 FULLY_CONNECTED as a 1×1 CONV_2D.

    The two runtimes round the former apart in about one value of 600, and the latter alike.
    """
    operators, program.operators = program.operators, []
    for operator in operators:
        if operator.code != "FULLY_CONNECTED" or operator.inputs[0].dtype != torch.int8:
            program.operators.append(operator)
            continue
        (rows, weight, bias), (output,) = operator.inputs, operator.outputs
        assert weight.data is not None
        pixels = (1, 1, math.prod(rows.shape[:-1]))
        shape = (*pixels, rows.shape[-1])
        image = program.emit("RESHAPE", [rows, integers(shape)], shape, rows)
        kernel = constant(weight.data[:, None, None], scales=weight.scales)
        activation = operator.options.get("fusedActivationFunction", "NONE")
        inputs, shape = [image, kernel, bias], (*pixels, output.shape[-1])
        result = program.emit("CONV_2D", inputs, shape, output, fusedActivationFunction=activation, **_POINTWISE)
        program.add("RESHAPE", [result, integers(output.shape)], [output])
