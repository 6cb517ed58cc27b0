"""What earlier releases stored still loads. Run under a release with its name as argument, this file writes it."""

import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import qcore
from qcore.testing import sqnr
from qcore_fxfront import prepare, to_module

HERE = Path(__file__).parent
RELEASES = ["0893d07", "90d58c5"]


class Mixed(nn.Module):
    """Layers whose tensors are packed, turned or made up on the way to a graph."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            *(nn.Conv2d(2, 20, 1, bias=False), nn.GroupNorm(20, 20, affine=False), nn.BatchNorm2d(20, affine=False)),
            *(nn.Upsample(scale_factor=2, mode="nearest-exact"), nn.Conv2d(20, 8, 3, 4), nn.Hardswish()),
        )
        self.lstm = nn.LSTM(8, 4, batch_first=True, bidirectional=True)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.norm, self.head = nn.LayerNorm(8, elementwise_affine=False), nn.Linear(8, 3)

    def forward(self, x):
        y = self.lstm(self.stem(x).flatten(2).mT)[0]
        return self.head(self.norm(self.attention(y, y[:, 1:], y[:, 1:], need_weights=False)[0]))


class Nested(nn.Module):
    """It has what a graph alone cannot say: containers, a setting and a Dropout."""

    def __init__(self):
        super().__init__()
        self.drop, self.head = nn.Dropout(0.25), nn.Linear(4, 3)

    def forward(self, batch, gain=2):
        return {"scores": (self.head(self.drop(batch["x"])) * gain,)}


def plain():
    return nn.Sequential(nn.Conv2d(2, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 1))


CASES = {
    "float": (Mixed, {}, "float"),
    "w8": (Mixed, {"recipe": "w8"}, "quantized"),
    "dpu": (plain, {"backend": "dpu"}, "quantized"),
}


def record(folder):
    torch.manual_seed(1)
    module, x = Nested().eval(), torch.randn(8, 4)
    qcore.quantize(module, recipe="float", example_inputs=({"x": x}, 2)).save(folder / "nested.qcore")
    save_file({"x": x, "y": module({"x": x})["scores"][0].detach()}, folder / "nested.safetensors")
    for name, (build, options, mode) in CASES.items():
        torch.manual_seed(1)
        x = torch.randn(8, 2, 4, 4)
        quantizable, _ = prepare(build().eval(), x, **options)
        if mode == "quantized":
            quantizable.mode = "calibrate"
            quantizable(x)
            quantizable.mode = mode
        with torch.no_grad():
            for weight in quantizable.parameters():
                weight += 0.02 * torch.randn_like(weight)
            save_file(quantizable.state_dict() | {"x": x, "y": quantizable(x)}, folder / f"{name}.safetensors")


def restored(release, name):
    (build, _, mode), state = CASES[name], load_file(HERE / release / f"{name}.safetensors")
    x, y = state.pop("x"), state.pop("y")
    quantizable, _ = prepare(build().eval(), x)
    quantizable.load_state_dict(state)
    quantizable.mode = mode
    return quantizable, x, y


@pytest.mark.parametrize(("release", "name"), [*(("0893d07", name) for name in CASES), ("90d58c5", "dpu")])
def test_a_released_state_dict_gives_the_released_outputs(release, name):
    quantizable, x, y = restored(release, name)
    assert sqnr(y, quantizable(x)) > 80


@pytest.mark.parametrize("release", RELEASES)
def test_a_released_run_becomes_a_module_with_its_containers_and_dropout(release):
    module = to_module(qcore.load_result(HERE / release / "nested.qcore"))
    call = load_file(HERE / release / "nested.safetensors")
    (scores,) = module({"x": call["x"]}, gain=2)["scores"]
    torch.testing.assert_close(scores, call["y"])
    assert module.drop.p == 0.25


def test_a_released_state_dict_for_the_dpu_exports_within_its_rules(tmp_path):
    pytest.importorskip("qcore_targets")
    export = restored("0893d07", "dpu")[0].export(tmp_path / "out.onnx")
    assert not [note for note in export.notes if "breaks a rule" in note]


if __name__ == "__main__":
    record(HERE / sys.argv[1])
