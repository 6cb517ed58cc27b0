import re
from pathlib import Path

import pytest

import qcore
from qcore.testing import GraphBuilder, check_backend

LAYERS = '[operators]\nlayers = ["Conv", "Gemm"]\n'


def describe(tmp_path, text, encoding="utf-8"):
    (path := tmp_path / "my chip.toml").write_bytes(text.encode(encoding))
    return str(path)


def test_the_manuals_example_keeps_the_contract(tmp_path):
    manual = (Path(__file__).parents[3] / "docs" / "targets.md").read_text(encoding="utf-8")
    check_backend(describe(tmp_path, re.search(r"```toml\n(.*?)```", manual, re.DOTALL)[1]))


@pytest.mark.parametrize(
    "text",
    [
        "[weights]\nbits = 6\n[activations]\nbits = 7\nsigned = false\nsymmetric = false\n" + LAYERS,
        'bias = "int32"\nextends = "dpu"\n[activations]\nrounding = "half_away"',
        "max_opset = 11\n[weights]\ngranularity = 'channel'\n" + LAYERS,
    ],
)
def test_unusual_chips_keep_the_contract(tmp_path, text):
    check_backend(describe(tmp_path, text))


def test_a_table_changes_only_the_keys_it_gives(tmp_path, residual, plain):
    chip = describe(tmp_path, 'extends = "dpu"\r\n[limits.Conv]\r\nkernel_shape = [1, 1]\r\n', "utf-16")
    layers = qcore.quantize(*residual, plain, chip).report["layers"]
    assert layers[0]["reason"] == "my chip takes Conv with kernel_shape 1, not 3"
    assert layers[-1]["weights"] == "int8 per tensor, power of two"


def test_letter_case_in_a_value_changes_nothing(tmp_path, residual, plain):
    text = 'extends = "DPU"\nbias = "Int32"\n[weights]\nrounding = "HALF_UP"\npower_of_two = true\n'
    text += '[limits.Conv]\nauto_pad = "NOTSET"\ngrouping = "None"'
    layers = qcore.quantize(*residual, plain, describe(tmp_path, text)).report["layers"]
    assert {layer["mode"] for layer in layers} == {"integer"}
    assert "power of two" in layers[0]["weights"]


def test_a_limit_applies_to_an_attribute_left_at_its_default(tmp_path, plain):
    text = LAYERS + 'requantizing = "LeakyRelu"\nwhole_graph = true\n[limits]\nLeakyRelu.alpha = [0.1, 0.1]'
    net = GraphBuilder()
    x = net.op("LeakyRelu", net.conv(net.input("batch", 3, 4, 4), 4), alpha=0.1, name="given")
    result = qcore.quantize(
        net.build(net.op("LeakyRelu", x, name="default")), net.samples(), plain, describe(tmp_path, text)
    )
    assert result.config.output("given")
    assert result.config.reasons["default"].endswith("alpha 0.1, not 0.01")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "operators.layers is empty"),
        ('name = ""\n' + LAYERS, "name is empty"),
        ("[weights", "is not valid TOML"),
        ('extends = "tensort"', 'did you mean "tensorrt"'),
        ('bias = "int24"\n' + LAYERS, 'bias cannot be "int24"'),
        (LAYERS + "[weight]", 'no key "weight"; did you mean "weights"'),
        (LAYERS + "bias = 'float'", '[operators] has no key "bias"'),
        ("weights = 8\n" + LAYERS, "[weights] must be a table, not 8"),
        (LAYERS + "[weights]\nbits = '8'", 'weights.bits must be a whole number, not "8"'),
        (LAYERS + "[weights]\nbits = true", "weights.bits must be a whole number, not true"),
        (LAYERS + "[weights]\nbits = [8, 32]", "bits must be from 2 to 16"),
        (LAYERS + "[weights]\nbits = []", "bits is an empty list"),
        (LAYERS + "[weights]\nkind = 'e4m3'\nbits = 4", "e4m3 has bits = 8, not 4"),
        (LAYERS + "[activations]\ngranularity = 'channel'", 'must be "tensor"'),
        (LAYERS + "same_grid = ['Maxpool']", 'did you mean "MaxPool"'),
        (LAYERS + "same_grid = 'Add'\nrequantizing = 'Add'", "Add is in both"),
        (LAYERS + "residual = 'MatMul'", "MatMul, which is not in operators.layers"),
        (LAYERS + "[fusions]\nConv = ['ReLU']", 'did you mean "Relu"'),
        (LAYERS + "[limits.Conv]\nstride = [1, 2]", 'did you mean "strides"'),
        (LAYERS + "[limits.Conv]\nstrides = [2, 1]", "must be [least, greatest]"),
        (LAYERS + "[limits.Conv]\nstrides = [nan, 1]", "must be a number"),
        (LAYERS + "[limits.Conv]\ngrouping = ['depthwize']", 'did you mean "depthwise"'),
        (LAYERS + "[grids]\nTanh = {bits = 8, scale = 0.1}", "needs zero_point"),
        (LAYERS + "[shifts]\ncut = [0, 16]", "needs weights and activations with power_of_two"),
    ],
)
def test_a_wrong_table_is_refused_with_its_cause(tmp_path, residual, text, message):
    with pytest.raises(qcore.InputError, match=re.escape(message)) as error:
        qcore.start(*residual, backend=describe(tmp_path, text))
    assert "my chip.toml" in str(error.value)


def test_a_missing_table_is_named(tmp_path, residual):
    with pytest.raises(qcore.InputError, match=r'absent\.toml" does not exist'):
        qcore.start(*residual, backend=tmp_path / "absent.toml")
