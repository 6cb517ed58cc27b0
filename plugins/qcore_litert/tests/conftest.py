import itertools
from collections import Counter

import pytest
import torch
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import qcore
from qcore.testing import sqnr

#: Integers at any cost in accuracy, and nothing that needs long.
PLAIN_INT8 = {"extends": "float", "weights": {"quantize": True}, "activations": {"quantize": True}}


class Written:
    """A model that was quantized and written, run through its signature as an app would."""

    def __init__(self, result, path):
        self.result, self.path = result, path
        self.notes = result.export(path).notes
        self.interpreter = Interpreter(str(path), experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
        self.details = self.interpreter._get_ops_details()
        self.operators = Counter(operator["op_name"] for operator in self.details)
        self.tensors = {tensor["index"]: tensor for tensor in self.interpreter.get_tensor_details()}

    def operands(self, code):
        """For each such operator, the details of its inputs and then of its outputs."""
        found = (operator for operator in self.details if operator["op_name"] == code)
        return [[self.tensors[index] for index in (*item["inputs"], *item["outputs"])] for item in found]

    def run(self, feed, resolver=OpResolverType.AUTO):
        """In the model's layout, and as floats."""
        runner = Interpreter(str(self.path), experimental_op_resolver_type=resolver).get_signature_runner()
        inputs, outputs = {}, {}
        for name, port in runner.get_input_details().items():
            value = feed[name].permute(0, 2, 3, 1) if self._is_channels_last("Input", name) else feed[name]
            scale, zero_point = port["quantization"]
            if scale:
                limit = 2 ** (8 * port["dtype"]().itemsize - 1)
                value = (value / scale + zero_point).round().clamp(-limit, limit - 1)
            inputs[name] = value.numpy().astype(port["dtype"], order="C")
        for name, value in runner(**inputs).items():
            scale, zero_point = runner.get_output_details()[name]["quantization"]
            value = (torch.tensor(value).float() - zero_point) * scale if scale else torch.tensor(value)
            outputs[name] = value.permute(0, 3, 1, 2) if self._is_channels_last("Output", name) else value
        return outputs

    def _is_channels_last(self, side, name):
        return any(note.startswith(f'{side} "{name}"') and "channels-last" in note for note in self.notes)

    def agreement(self, reference, feeds, resolver=OpResolverType.AUTO):
        """The least SQNR of an output against a function of a feed, whose types and shapes it must have."""
        runs = [(reference(feed), self.run(feed, resolver)) for feed in feeds]
        ratios = []
        for name in runs[0][0]:
            expected, found = ([run[side][name] for run in runs] for side in (0, 1))
            assert (found[0].shape, found[0].dtype) == (expected[0].shape, expected[0].dtype)
            ratios.append(sqnr(expected, found))
        return min(ratios)


@pytest.fixture(scope="session")
def write(tmp_path_factory):
    folder, numbers, registry = tmp_path_factory.mktemp("litert"), itertools.count(), qcore.Registry()

    def write(model, data=None, recipe=PLAIN_INT8, options="", **settings):
        result = qcore.quantize(model, data, recipe, f"litert:{options}", registry=registry, **settings)
        return Written(result, folder / f"{next(numbers)}.tflite")

    return write
