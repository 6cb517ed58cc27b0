import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from PIL import Image

import qcore
from qcore.cli import main
from qcore.data import load_function
from qcore.testing import run_in_runtime, sqnr

SCRIPT = """
import torch
from torch import nn

def build():
    torch.manual_seed(1)
    return nn.Sequential(nn.Conv2d(3, 8, 3, 4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2))

def with_example():
    return build(), torch.ones(1, 3, 20, 20)

def weights():
    return build().state_dict()
"""


@pytest.fixture
def folder(tmp_path, monkeypatch, images):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.py").write_text(SCRIPT)
    np.save("data.npy", torch.cat(images).numpy())
    return tmp_path


def test_the_entry_point_imports_no_torch():
    code = "import sys, qcore; qcore.Registry().get(qcore.FrontendEntry, 'pytorch'); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_function_in_a_file_is_a_model(folder, images):
    assert main(["quantize", "model.py:build", "--data", "data.npy", "-o", "int8.onnx"]) == 0
    expected = load_function("model.py:build")()(images[0])
    assert sqnr(expected, run_in_runtime("int8.onnx", {"input": images[0]})["output"]) > 25
    assert qcore.load("model.py:with_example").inputs["input"].shape == ("batch", 3, 20, 20)


def test_a_folder_of_images_sets_its_own_size(folder):
    (folder / "photos").mkdir()
    for index in range(3):
        Image.new("RGB", (40, 30), (index * 90, 20, 200)).save(folder / "photos" / f"{index}.png")
    assert qcore.start("model.py:build", "photos").samples[0]["input"].shape == (3, 3, 30, 40)


def test_a_pt2_file_of_a_sequential_is_read(folder):
    module, x = torch.nn.Sequential(torch.nn.Linear(4, 2)), torch.ones(1, 4)
    torch.export.save(torch.export.export(module, (x,)), "plain.pt2")
    (output,) = qcore.Executor(qcore.load("plain.pt2")).run({"input": x}).values()
    torch.testing.assert_close(output, module(x).detach())


def test_a_pt2_file_is_a_model(folder, net, images):
    program = torch.export.export(net, (images[0],), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    torch.export.save(program, "net.pt2")
    assert main(["quantize", "net.pt2", "--data", "data.npy", "-o", "int8.onnx", "--keep-float", "layer1.0.conv1"]) == 0
    assert sqnr(net(images[1][:3]), run_in_runtime("int8.onnx", {"x": images[1][:3]})["output"]) > 25
    with pytest.raises(qcore.InputError, match="in training mode"):
        qcore.load(torch.export.export(net.train(), (images[0],)))


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("net.pth", ["checkpoint", "FILE.py:function", ".pt2"]),
        ("model.py", ["names no function", "model.py:build"]),
        ("model.py:weights", ["returned a OrderedDict", "must return a module"]),
        ("broken.pt2", ["damaged"]),
        ("absent.pt2", ["does not exist"]),
    ],
)
def test_what_is_no_model_is_told_apart(folder, net, model, words, capsys):
    torch.save(net.state_dict(), "net.pth")
    (folder / "broken.pt2").write_bytes(b"half")
    assert main(["quantize", model, "--data", "data.npy", "-o", "int8.onnx"]) == 2
    message = capsys.readouterr().err
    assert all(word in message for word in words)


@pytest.mark.parametrize("source", ["weights.safetensors", torch.nn.Linear(2, 2)], ids=["weights", "module"])
def test_a_frontend_that_knows_the_source_better_gets_it(source):
    @dataclass
    class Specialist:
        def load(self, source, data):
            return qcore.Graph(name="specialist")

    class Plugin:
        @qcore.hookimpl
        def qcore_frontends(self):
            return [qcore.FrontendEntry("specialist", Specialist, lambda source: 0.6)]

    assert qcore.load(source, registry=qcore.Registry([Plugin()])).name == "specialist"


@pytest.mark.parametrize("command", ["quantize", "verify"])
def test_help_says_which_models_can_run_code(command, capsys):
    with suppress(SystemExit):
        main([command, "--help"])
    assert "A .py or .pt2 model can run code" in " ".join(capsys.readouterr().out.split())


def test_verify_takes_the_same_model(folder):
    assert main(["quantize", "model.py:build", "--data", "data.npy", "-o", "int8.onnx"]) == 0
    verify = ["verify", "model.py:build", "int8.onnx", "--data", "data.npy", "--min-sqnr"]
    assert [main([*verify, floor]) for floor in ("20", "120")] == [0, 1]


def test_spectral_norm_is_quantized_even_inside_inference_mode(images):
    module = torch.nn.utils.parametrizations.spectral_norm(torch.nn.Conv2d(3, 64, 3)).eval()
    with torch.inference_mode():
        result = qcore.quantize(module, images, "w8")
    assert [layer["mode"] for layer in result.report["layers"]] == ["weight-only"]


@pytest.mark.parametrize(("tied", "scaled"), [(False, ["1", "2"]), (True, ["1"])])
def test_outlying_channels_are_scaled_unless_the_weight_is_tied(tied, scaled):
    table, inner, head = torch.nn.Embedding(512, 128), torch.nn.Linear(128, 128), torch.nn.Linear(128, 512)
    with torch.no_grad():
        table.weight[:, 0] *= 300
        inner.weight[:, 0] /= 300
        inner.weight[1] *= 300
        head.weight[:, 1] /= 300
    if tied:
        head.weight = table.weight
    passes = ["scale-channels:layers=*,min_gain=0", ("step-back", None)]
    result = qcore.quantize(torch.nn.Sequential(table, inner, head), [torch.randint(512, (8, 32))], passes=passes)
    assert result.report["details"]["scale-channels"] == scaled
