import io
import zipfile

import onnx
import pytest
import torch
from onnx import TensorProto, parser

from qcore.builtin.onnx.frontend import OnnxFrontend
from qcore.errors import InputError
from qcore.graph.writing import to_onnx
from qcore.testing import GraphBuilder, run_in_runtime

load = OnnxFrontend().load


@pytest.fixture
def model():
    net = GraphBuilder()
    return to_onnx(net.build(net.linear(net.input("batch", 8), 4)))


def parse(text, opset=17):
    return parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}, "local": 1]>' + text)


def save_external(model, folder):
    folder.mkdir(parents=True, exist_ok=True)
    twin = onnx.ModelProto.FromString(model.SerializeToString())
    onnx.save(twin, folder / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    return folder / "m.onnx"


def set_external(path, key, value):
    stored = onnx.load(path, load_external_data=False)
    next(item for item in stored.graph.initializer[0].external_data if item.key == key).value = value
    path.write_bytes(stored.SerializeToString())


def assert_same(graph, model):
    feed = {"x": torch.arange(16.0).reshape(2, 8)}
    torch.testing.assert_close(run_in_runtime(graph, feed), run_in_runtime(model, feed))


def zipped(name):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr(zipfile.ZipInfo(name), "")
    return content.getvalue()


def test_a_message_is_read_and_left_unchanged(model):
    before = model.SerializeToString()
    graph = load(model)
    assert_same(graph, model)
    for tensor in graph.constants.values():
        tensor.zero_()
    assert model.SerializeToString() == before


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("m.onnx", b"", "is empty"),
        ("m.onnx", b"some notes", "not an ONNX file"),
        ("m.onnx", b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        ("m.onnx", b"\n<!DOCTYPE html><html>", "not an ONNX file"),
        ("m.bin", zipped("m/data.pkl"), "weights without a graph"),
        ("m.pt", zipped("m/data.pkl"), "FILE.py:function"),
        ("m.ckpt", zipped("m/data.pkl"), "FILE.py:function"),
        ("m.pt2", zipped("m/other"), "qcore-fxfront"),
        ("m.pth", b"\x80\x02\x8a\x0a", "qcore-fxfront"),
        ("m.py", b"import torch", "qcore-fxfront"),
        ("m.npz", zipped("x.npy"), "--data"),
        ("m.zip", zipped("m.onnx"), "unpack"),
        ("m.tflite", b"\x1c\0\0\0TFL3", "tf2onnx.convert --tflite"),
        ("m.keras", zipped("config.json"), 'format="onnx"'),
        ("m.pte", b"\x1c\0\0\0ET12", "ExecuTorch.*no way back.*pt2"),
        ("m.mlmodel", b"\x08\x04", "Core ML.*PyTorch"),
        ("m.ort", b"\x14\0\0\0ORTM", r"\.ort format"),
        ("m.safetensors", b'\x40\0\0\0\0\0\0\0{"w"', "FILE.py:function"),
    ],
)
def test_another_kind_of_file_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        load(tmp_path / name)


@pytest.mark.parametrize(
    ("file", "message"), [("m.mlpackage/Manifest.json", "Core ML"), ("m/saved_model.pb", "--saved-model")]
)
def test_another_tools_folder_is_named(tmp_path, file, message):
    (folder := (tmp_path / file).parent).mkdir()
    (tmp_path / file).write_text("{}")
    with pytest.raises(InputError, match=message):
        load(folder)


def test_a_wrong_path_gets_the_nearest_right_one(tmp_path, model):
    onnx.save(model, tmp_path / "model.onnx")
    for wrong in (tmp_path / "modle.onnx", tmp_path):
        with pytest.raises(InputError, match=r'did you mean ".*model\.onnx"'):
            load(wrong)


def test_a_file_cut_anywhere_is_called_truncated(tmp_path, model):
    content = model.SerializeToString()
    for length in range(1, len(content)):
        (tmp_path / "m.onnx").write_bytes(content[:length])
        with pytest.raises(InputError, match="is truncated"):
            load(tmp_path / "m.onnx")


@pytest.mark.parametrize(("opset", "message"), [(6, "oldest"), (999, "upgrade onnx")])
def test_an_opset_out_of_range_is_refused(opset, message):
    with pytest.raises(InputError, match=message):
        load(parse("g (float[2] x) => (float[2] y) { y = Neg(x) }", opset))


@pytest.mark.parametrize(
    "body",
    [
        "c = QuantizeLinear(x, s) y = DequantizeLinear(c, s)",
        "y = QLinearMatMul(x, s, q, q, s, q, s, q)",
        "c, k, z = DynamicQuantizeLinear(x) y = MatMulInteger(c, q)",
    ],
)
def test_a_quantized_model_without_weights_to_decode_is_refused(body):
    with pytest.raises(InputError, match="already quantized"):
        load(parse("g (float[1, 1] x) => (y) <int8[1, 1] q = {3}, float s = {2}> {" + body + "}"))


def test_a_scaled_table_of_bytes_that_is_no_weight_is_read():
    body = "{ c = Cast<to = 1>(q) w = Mul(c, s) y = Add(x, w) }"
    assert load(parse("g (float[1, 1] x) => (y) <int8[1, 1] q = {3}, float s = {2}>" + body)).walk()


def test_only_the_float_recipes_files_are_read_again(model):
    onnx.helper.set_model_props(model, {"qcore.recipe": "float"})
    load(model)
    onnx.helper.set_model_props(model, {"qcore.recipe": "w8"})
    with pytest.raises(InputError, match=r"already quantized.*w8"):
        load(model)


def function(name, body):
    return f'<domain: "local", opset_import: ["": 17, "local": 1]> {name} (a, b) => (c) {{ {body} }}'


CALLER = "g (float[2, 8] x) => (float[2, 8] y) <float[1] w = {3}> { y = local.F0(x, w) }"


def test_local_functions_are_inlined():
    model = parse(CALLER + function("F0", "w = local.F1(a, b) c = Neg(w)") + function("F1", "c = Mul(a, b)"))
    graph = load(model)
    assert [operation.kind for operation in graph.walk()] == ["Mul", "Neg"]
    assert_same(graph, model)
    assert len(model.functions) == 2


def test_functions_that_never_end_are_refused_before_inlining():
    with pytest.raises(InputError, match="calls itself"):
        load(parse(CALLER + function("F0", "c = local.F0(a, b)")))
    doubling = "".join(function(f"F{i}", f"t = local.F{i + 1}(a, b) c = local.F{i + 1}(t, b)") for i in range(40))
    with pytest.raises(InputError, match="past the limit"):
        load(parse(CALLER + doubling))


def test_external_weights_are_read_from_anywhere_and_never_written(tmp_path, model, monkeypatch):
    path = save_external(model, tmp_path / "folder")
    monkeypatch.chdir(tmp_path)
    graph, stored = load("folder/m.onnx"), path.with_name("m.data").read_bytes()
    assert [source.resolve() for source in graph.sources] == [path.resolve(), path.with_name("m.data").resolve()]
    assert_same(graph, model)
    for tensor in graph.constants.values():
        tensor.zero_()
    assert path.with_name("m.data").read_bytes() == stored


def test_a_hugging_face_cache_is_read(tmp_path, model):
    snapshot = tmp_path / "snapshots/main/onnx"
    save_external(model, snapshot)
    (tmp_path / "blobs").mkdir()
    for blob, name in enumerate(("m.onnx", "m.data")):
        (snapshot / name).rename(tmp_path / f"blobs/{blob}")
        (snapshot / name).symlink_to(f"../../../blobs/{blob}")
    assert_same(load(snapshot / "m.onnx"), model)


@pytest.mark.parametrize("location", ["../other.data", "link.data", "{}/other.data"])
def test_weights_outside_the_folder_are_refused(tmp_path, model, location):
    path = save_external(model, tmp_path / "folder")
    (tmp_path / "other.data").write_bytes(bytes(1000))
    path.with_name("link.data").symlink_to(tmp_path / "other.data")
    set_external(path, "location", location.format(tmp_path))
    with pytest.raises(InputError, match="outside the model's folder"):
        load(path)


def test_a_short_or_missing_weights_file_is_named(tmp_path, model):
    path = save_external(model, tmp_path)
    with pytest.raises(InputError, match="by its path"):
        load(onnx.load(path, load_external_data=False))
    for content in (bytes(10), b""):
        path.with_name("m.data").write_bytes(content)
        with pytest.raises(InputError, match=r'm\.data" is truncated'):
            load(path)
    path.with_name("m.data").unlink()
    with pytest.raises(InputError, match=r'm\.data" is missing'):
        load(path)


def declare_table(folder, rows):
    model = parse("g (int64[1] i) => (float[1, 1024] y) { y = Gather(w, i) }")
    weight = model.graph.initializer.add(name="w", data_type=TensorProto.FLOAT, dims=[rows, 1024])
    weight.data_location = TensorProto.EXTERNAL
    weight.external_data.add(key="location", value="w.data")
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    return folder / "m.onnx"


def test_a_model_over_2_gb_is_mapped(tmp_path):
    rows = 600_000
    with (tmp_path / "w.data").open("wb") as file:  # sparse: only the last row is written
        file.seek((rows - 1) * 4096)
        file.write(torch.ones(1024).numpy().tobytes())
    table = load(declare_table(tmp_path, rows)).constants["w"]
    assert table.nbytes > 2 << 30
    assert (table[0].sum(), table[-1].sum()) == (0, 1024)


def test_a_huge_declared_tensor_is_refused_before_any_file_is_opened(tmp_path):
    with pytest.raises(InputError, match="past the limit"):
        load(declare_table(tmp_path, 1 << 40))
