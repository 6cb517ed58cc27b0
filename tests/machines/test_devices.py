"""Every pass on a device that is not the CPU: a pretended one always, and a GPU where there is one."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

GPU = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU"))


@pytest.mark.parametrize("device", ["pretend", GPU])
def test_a_device_gives_what_the_cpu_gives_and_holds_one_block_at_a_time(device):
    if device == "pretend" and not hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"):
        pytest.skip("this torch cannot add a device from Python")
    script = Path(__file__).with_name("on_device.py")
    found = json.loads(subprocess.run([sys.executable, script, device], stdout=subprocess.PIPE, check=True).stdout)
    for name, (on_cpu, elsewhere) in found["sqnr"].items():
        # QDrop's mask follows the memory format, which is channels-last on the CPU alone.
        assert elsewhere == pytest.approx(on_cpu, abs=3 if name == "blocktune" else 1.5), name
    shallow, four_times_as_deep = found["peaks"]
    assert 0 < four_times_as_deep <= 1.1 * shallow
