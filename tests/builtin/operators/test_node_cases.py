"""ONNX's own node tests, run with the fallback switched off so that only a torch kernel can pass."""

import re
import warnings
from collections import defaultdict
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx.backend.test.case.node import collect_testcases

import qcore
from qcore.builtin.onnxruntime.fallback import Fallback
from qcore.builtin.operators import KERNELS
from qcore.execute.control import CONTROL
from qcore.graph.tensors import to_numpy, to_torch
from qcore.onnx import from_onnx

DOCS = Path(__file__).parents[3] / "docs"
OPERATORS = sorted({*KERNELS, *CONTROL})

#: The cases that a kernel does not pass, and why.
EXCLUDED = {
    "batchnorm_*_training_mode": "training mode goes to the fallback",
    "training_dropout": "a random mask goes to the fallback",
    "training_dropout_mask": "a random mask goes to the fallback",
    "training_dropout_default*": "a random mask goes to the fallback",
    "maxpool_with_argmax_*": "the indices of the maxima go to the fallback",
    "scan_sum": "the Scan of opset 8, with a batch axis, goes to the fallback",
    "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "it counts places past the padding; the kernel, like ONNX Runtime, does not"
    ),
}
#: Cases whose data differ in onnx 1.19 from those of today's releases.
CORRECTED_SINCE = (
    "attention_*gqa*",
    "attention_*qk_matmul_bias*",
    "attention_*qk_matmul_softcap",
    "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
    "l2normalization_axis_0",
    "resize_downsample_scales_*_align_corners",
    "rotary_embedding_*rotary_dim",
)
#: Float inputs that a kernel reads as numbers: they have no gradient, and the meta device cannot hold them.
READ = {"Resize": (1, 2), "Upsample": (1,), "OneHot": (0, 1), "Dropout": (1,), "Range": (0, 1, 2), "NonZero": (0,)}


def arrays(values):
    return [onnx.numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else v for v in values]


def is_plain(value):
    """A float32, float64, integer or boolean tensor."""
    return isinstance(value, np.ndarray | np.generic) and value.dtype.char in "fd?" + np.typecodes["AllInteger"]


def excluded(case, patterns=EXCLUDED):
    return any(fnmatchcase(case.name, f"test_{pattern}") for pattern in patterns)


@pytest.fixture(scope="module")
def cases():
    """The plain cases of each operator, without those that spell a function out in other operators."""
    state = np.random.get_state()
    np.random.seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # some cases overflow on purpose
        collected = collect_testcases(None)
    np.random.set_state(state)
    found = defaultdict(list)
    for case in collected:
        if onnx.__version__.startswith("1.19.") and excluded(case, CORRECTED_SINCE):
            continue
        nodes = case.model.graph.node
        plain = all(is_plain(value) for data in case.data_sets for part in data for value in arrays(part))
        if plain and "_expanded" not in case.name and not nodes[-1].domain and nodes[-1].op_type in OPERATORS:
            found[nodes[-1].op_type].append(case)
    return found


@pytest.fixture(autouse=True)
def _no_fallback(monkeypatch):
    def refuse(self, values):
        raise AssertionError("it was handed to the fallback")

    monkeypatch.setattr(Fallback, "__call__", refuse)


def failure(case):
    """Why a case fails, or None."""
    try:
        executor = qcore.Executor(from_onnx(case.model))
        for inputs, outputs in case.data_sets:
            feed = {item.name: value.copy() for item, value in zip(case.model.graph.input, arrays(inputs), strict=True)}
            results = executor.run(feed)
            for item, expected in zip(case.model.graph.output, arrays(outputs), strict=True):
                found = to_numpy(results[item.name])
                assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
                if expected.dtype.kind == "f":
                    np.testing.assert_allclose(found, expected, rtol=case.rtol, atol=max(case.atol, 1e-6))
                else:
                    np.testing.assert_array_equal(found, expected)
            for value, original in zip(feed.values(), arrays(inputs), strict=True):
                np.testing.assert_array_equal(value, original, "an input was changed")
    except (AssertionError, qcore.InputError) as error:
        return " ".join(str(error).split())[:300]
    return None


@pytest.mark.parametrize("operator", OPERATORS)
def test_kernel_passes_its_node_cases(cases, operator):
    assert cases[operator]
    assert {case.name: why for case in cases[operator] if not excluded(case) and (why := failure(case))} == {}


def test_every_exclusion_is_needed(cases):
    assert [case.name for group in cases.values() for case in group if excluded(case) and not failure(case)] == []


def test_docs_list_the_operators_and_count_their_cases(cases):
    text = (DOCS / "reference/operators.md").read_text(encoding="utf-8")
    listed = text.partition("## Torch kernels")[2].partition("\n#")[0]
    rows = re.findall(r"^\| [^|]+ \| (.+) \|$", listed, re.MULTILINE)[2:]
    assert sorted(name for row in rows for name in row.split(", ")) == OPERATORS
    assert f"{len(OPERATORS)} operator types" in text
    figures = (DOCS / "benchmarks.md").read_text(encoding="utf-8")
    version, passed, total = re.search(r"With onnx (\d+\.\d+), (\d+) of the (\d+)", figures).groups()
    if not onnx.__version__.startswith(f"{version}."):
        pytest.skip(f"the count is for onnx {version}")
    every = [case for group in cases.values() for case in group]
    assert (int(passed), int(total)) == (sum(not excluded(case) for case in every), len(every))


def calls(cases, operator):
    """Each passing case as a function of its inputs, those inputs, which of them are float data, and its outputs."""
    for case in cases[operator]:
        if not excluded(case):
            executor, graph = qcore.Executor(from_onnx(case.model)), case.model.graph
            for name, kind in executor.graph.inputs.items():  # or it would narrow gradcheck's doubles
                executor.graph.inputs[name] = qcore.ValueType(None, kind.shape)
            names, node = [item.name for item in graph.input], graph.node[-1]
            inputs, outputs = ([to_torch(value) for value in arrays(part)] for part in case.data_sets[0])
            read = [name for index, name in enumerate(node.input) if index in READ.get(operator, ())]
            data = [index for index, x in enumerate(inputs) if x.is_floating_point() and names[index] not in read]

            def run(*values, executor=executor, names=names):
                return tuple(executor.run(dict(zip(names, values, strict=True))).values())

            yield run, inputs, data, outputs


@pytest.mark.parametrize("operator", sorted(KERNELS))
def test_kernel_takes_any_strides(cases, operator):
    def scattered(x):
        backwards = list(reversed(range(x.ndim)))
        return torch.stack([x.permute(backwards)] * 2, -1)[..., 1].permute(backwards)

    for run, inputs, _, _ in calls(cases, operator):
        torch.testing.assert_close(run(*map(scattered, inputs)), run(*inputs), rtol=1e-4, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("operator", sorted(KERNELS))
def test_kernel_follows_its_data_to_another_device(cases, operator):
    for run, inputs, data, outputs in calls(cases, operator):
        if any(x.dtype == torch.uint64 for x in inputs):
            continue  # its top bit is read
        for moved in (data, data[:1]):
            results = run(*(x.to("meta") if index in moved else x for index, x in enumerate(inputs)))
            assert [(y.shape, y.dtype) for y in results] == [(y.shape, y.dtype) for y in outputs]
            if moved and operator != "CastLike":
                assert results[0].is_cpu == (operator in ("Shape", "Size"))


@pytest.mark.parametrize("operator", sorted(KERNELS.keys() - {"Cast", "CastLike"}))
def test_gradient_matches_finite_differences(cases, operator):
    torch.manual_seed(0)
    for run, inputs, data, outputs in calls(cases, operator):
        if not data or not outputs[0].is_floating_point() or not all(x.isfinite().all() for x in (*inputs, *outputs)):
            continue
        for index in data:  # off the kinks and ties that the cases like to sit on
            x = inputs[index].double()
            inputs[index] = (x + 1e-3 * (1 + torch.rand_like(x))).requires_grad_()

        def first(*values, run=run):
            return run(*values)[0]

        assert torch.autograd.gradcheck(first, inputs, eps=1e-7, atol=1e-3, fast_mode=True)
