"""Two processes under torchrun, with gloo on the loopback interface."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import qcore
from qcore.cli import main
from qcore.onnx import write_onnx
from qcore.testing import GraphBuilder

#: Notes how many feeds each process calibrates on and which blocks it trains, and can kill the second at a block.
WATCHED = """
import os, sys
from qcore.builtin.calibrate.observers import MeanSquaredError
from qcore.cli import main
from qcore_blocktune.training import Blocktune

def note(text):
    with open("rank" + os.environ["RANK"], "a") as file:
        print(text, file=file)

def train(*given, train=Blocktune._train):
    if (os.environ["RANK"], given[-1].block.name) == ("1", os.environ.get("DIE_AT")):
        os._exit(9)
    note(given[-1].block.name)
    return train(*given)

def observe(self, tensor, observe=MeanSquaredError.observe):
    if tensor.shape[1] == 3:
        note("feed")
    observe(self, tensor)

Blocktune._train, MeanSquaredError.observe = train, observe
sys.exit(main(sys.argv[1:]))
"""
FILES = ["quantize", "model.onnx", "--data", "data.npy", "--batch-size", "4", "--json"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", next(name for _, name in socket.if_nameindex() if name.startswith("lo")))
    net = GraphBuilder()
    x = net.input("batch", 3, 8, 8)
    for index in range(3):
        x = net.op("Relu", net.conv(x, 32, name=f"layer{index}"))
    write_onnx(net.build(x), tmp_path / "model.onnx")
    samples = net.random(64, 3, 8, 8)
    samples = samples + samples.roll(1, 1) + samples.roll(1, 3)
    samples[4:8] *= 2  # some feeds then have a wider range than the others
    np.save("data.npy", samples.numpy())
    (tmp_path / "watched.py").write_text(WATCHED)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def torchrun(*flags):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [*launcher, *address, "watched.py", *FILES, *flags]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=300).stdout)


def unsupervised(first, second, **variables):
    """The exit status and stderr of two processes that no launcher stops when one fails."""
    variables |= {"TORCHELASTIC_RUN_ID": "test", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    shared = os.environ | variables | {"MASTER_PORT": free_port()}
    commands = ([sys.executable, "watched.py", *FILES, *flags] for flags in (first, second))
    processes = [
        subprocess.Popen(command, env=shared | {"RANK": str(rank)}, stderr=subprocess.PIPE, text=True)
        for rank, command in enumerate(commands)
    ]
    return [(process.communicate(timeout=300)[1], process.returncode)[::-1] for process in processes]


def noted(rank):
    file = Path(f"rank{rank}")
    lines = file.read_text().split()
    file.unlink()
    return lines


def test_two_processes_share_the_samples_and_get_the_scales_of_one(capsys):
    shared = torchrun("-o", "two.onnx", "--save", "two.qcore")
    assert noted(0) == noted(1) == ["feed"] * 6
    assert main([*FILES, "-o", "one.onnx", "--save", "one.qcore"]) == 0
    alone = json.loads(capsys.readouterr().out)
    assert shared["outputs"][0]["sqnr_db"] == pytest.approx(alone["outputs"][0]["sqnr_db"], abs=0.02)
    one, two = (dict(qcore.load_result(name).config.items()) for name in ("one.qcore", "two.qcore"))
    assert len(one) >= 6
    assert one.keys() == two.keys()
    for port, quantizer in one.items():
        torch.testing.assert_close(two[port].scale, quantizer.scale, rtol=1 / 2048, atol=0)  # a bin


def test_merged_hessians_give_the_codes_of_one_process():
    torchrun("-o", "two.onnx", "--save", "two.qcore", "--recipe", "w4a8", "--skip", "blocktune")
    assert main([*FILES, "-o", "one.onnx", "--save", "one.qcore", "--recipe", "w4a8", "--skip", "blocktune"]) == 0
    one, two = (qcore.load_result(name).config.input("layer0", 1).codes for name in ("one.qcore", "two.qcore"))
    assert (one == two).float().mean() > 0.99


@pytest.mark.slow
def test_two_processes_distil_in_half_the_steps():
    flags = ["--recipe", "w4a8", "--skip", "gptq", "--skip", "blocktune", "--pass", "distil:epochs=2"]
    details = torchrun("-o", "two.onnx", *flags)["details"]["distil"]
    assert details["iterations"] == 11  # of the 16 batches, 4 stay untouched and 1 is held back
    assert details["after"] < 0.95 * details["before"]


@pytest.mark.slow
def test_when_a_process_dies_the_other_stops_and_the_checkpoint_resumes(tmp_path):
    def flags(name):
        tuning = f"blocktune:iterations=90,rate=1,checkpoint={name}"
        return ["-o", f"{name}.onnx", "--recipe", "w4a4", "--skip", "gptq", "--pass", tuning]

    (status, error), (died, _) = unsupervised(flags("broken"), flags("broken"), DIE_AT="layer1")
    assert (status, died) == (1, 9)
    assert "process 0 stops, as another of the 2 has" in error
    assert not (tmp_path / "broken.onnx").exists()
    noted(1)
    tuned = torchrun(*flags("broken"))["details"]["blocktune"]
    assert [line for line in noted(1) if line != "feed"] == ["layer1", "layer2"]
    assert tuned["after"] < 0.9 * tuned["before"]
    torchrun(*flags("unbroken"))
    assert (tmp_path / "broken.onnx").read_bytes() == (tmp_path / "unbroken.onnx").read_bytes()


@pytest.mark.parametrize(
    ("flags", "part"), [(["--samples", "48"], "samples"), (["--pass", "bias-correction:samples=8"], "recipe")]
)
def test_processes_that_are_given_different_work_are_refused(flags, part):
    for status, error in unsupervised(["-o", "out.onnx"], ["-o", "out.onnx", *flags]):
        assert status == 2
        assert f"the same {part}" in error


def test_a_distributed_run_without_a_launcher_says_what_is_missing():
    with pytest.raises(qcore.InputError, match="must be started by torchrun"):
        qcore.quantize("model.onnx", "data.npy", distributed=True)
