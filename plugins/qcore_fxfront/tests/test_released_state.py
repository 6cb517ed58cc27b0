"""A state_dict that release 0893d07 wrote still loads. Run as a script under that release, this file writes them."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from qcore.testing import sqnr
from qcore_fxfront import prepare

FOLDER = Path(__file__).with_name("0893d07")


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


def plain():
    return nn.Sequential(nn.Conv2d(2, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 1))


CASES = {
    "float": (Mixed, {}, "float"),
    "w8": (Mixed, {"recipe": "w8"}, "quantized"),
    "dpu": (plain, {"backend": "dpu"}, "quantized"),
}


def record():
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
            save_file(quantizable.state_dict() | {"x": x, "y": quantizable(x)}, FOLDER / f"{name}.safetensors")


def restored(name):
    (build, _, mode), state = CASES[name], load_file(FOLDER / f"{name}.safetensors")
    x, y = state.pop("x"), state.pop("y")
    quantizable, _ = prepare(build().eval(), x)
    quantizable.load_state_dict(state)
    quantizable.mode = mode
    return quantizable, x, y


@pytest.mark.parametrize("name", CASES)
def test_a_released_state_dict_gives_the_released_outputs(name):
    quantizable, x, y = restored(name)
    assert sqnr(y, quantizable(x)) > 80


def test_a_released_state_dict_for_the_dpu_exports_within_its_rules(tmp_path):
    pytest.importorskip("qcore_targets")
    export = restored("dpu")[0].export(tmp_path / "out.onnx")
    assert not [note for note in export.notes if "breaks a rule" in note]


if __name__ == "__main__":
    record()
