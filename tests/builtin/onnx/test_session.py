import onnx
import pytest

from qcore import InputError
from qcore.onnx import Session
from qcore.pipeline import MissingRuntime


def model(body, *, kind="float", opset=18, ir_version=9):
    header = f'<ir_version: {ir_version}, opset_import: ["": {opset}, "chip": 1]>'
    return onnx.parser.parse_model(f"{header} g ({kind}[2] x) => ({kind}[2] y) {{ {body} }}")


@pytest.mark.parametrize(
    "valid",
    [
        model("y = chip.Fused(x)"),
        model("y = Erf(x)", kind="bfloat16"),
        model("y = Relu(x)", opset=99),
        model("y = Relu(x)", ir_version=99),
    ],
)
def test_a_model_that_needs_more_than_this_build_has_is_not_called_broken(valid):
    with pytest.raises(MissingRuntime, match="cannot load"):
        Session(valid)


def test_a_broken_model_is():
    with pytest.raises(InputError, match="cannot load") as caught:
        Session(model("y = Add(x, nothing)"))
    assert not isinstance(caught.value, MissingRuntime)
