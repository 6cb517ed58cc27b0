import subprocess
import sys

import pytest
import torch
from torch import nn

import qcore
from qcore.testing import sqnr
from qcore_fxfront import to_module

LOAD = """
import sys, torch
sys.modules["qcore"] = sys.modules["qcore_fxfront"] = None  # importing either now fails
modules = torch.jit.load("model.pt"), torch.export.load("model.pt2").module()
torch.save([[module(x) for x in torch.load("inputs")] for module in modules], "outputs")
"""


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.up, self.down = nn.Embedding(50, 64), nn.Linear(64, 64), nn.Linear(64, 64, bias=False)

    def forward(self, ids, *, gain):
        hidden = self.up(self.table(ids) * gain).relu()
        return {"scores": self.down(hidden).reshape(ids.shape[0], -1), "hidden": hidden}


def test_torch_alone_runs_both_files_at_any_batch_size(net, images, tmp_path):
    quantizable = to_module(qcore.quantize(net, images, backend="dpu"))
    for name in ("model.pt", "model.pt2"):
        quantizable.export_torch(tmp_path / name, images[0][:1])
    inputs = [images[1][:1], torch.cat(images[2:])]
    torch.save(inputs, tmp_path / "inputs")
    subprocess.run([sys.executable, "-c", LOAD], cwd=tmp_path, check=True)
    for outputs in torch.load(tmp_path / "outputs"):
        for x, found in zip(inputs, outputs, strict=True):
            torch.testing.assert_close(found, quantizable(x).detach(), rtol=0, atol=1e-6)
            assert sqnr(net(x), found) < 60
    with pytest.raises(qcore.InputError, match=r"must end in \.pt2"):
        quantizable.export_torch(tmp_path / "model.onnx", images[0])


@pytest.mark.parametrize("recipe", [{"extends": "int8", "activations": {"dynamic": False}}, "int8-dynamic", "w4"])
def test_files_keep_the_rounding_of_each_recipe_at_another_length(recipe, tmp_path):
    module, gain, ids = Tokens().eval(), torch.rand(()) + 1, torch.randint(50, (3, 9))
    calls = [{"ids": batch, "gain": gain} for batch in torch.randint(50, (4, 4, 6))]
    quantizable = to_module(qcore.quantize(module, calls, recipe))
    for name in ("model.pt", "model.pt2"):
        quantizable.export_torch(tmp_path / name, **calls[0])
    expected, exact = quantizable(ids, gain=gain)["scores"], module(ids, gain=gain)["scores"]
    assert sqnr(exact, expected) < 60
    for loaded in (torch.jit.load(tmp_path / "model.pt"), torch.export.load(tmp_path / "model.pt2").module()):
        assert sqnr(expected, loaded(ids, gain)["scores"]) > 80
