import pytest
import torch

import qcore
from qcore import InputError
from qcore.builtin.calibrate import sweep
from qcore.testing import GraphBuilder

PINNED = {"extends": "float", "weights": {"bits": 8}, "activations": {"bits": 8, "observer": "mse"}}


@pytest.fixture
def costly(monkeypatch):
    monkeypatch.setattr(sweep, "_CHEAP_SWEEP", 0)


def calibrated(samples, passes=(), observer="mse"):
    """The job, the quantizer of the input, and the number of samples that its observer saw."""
    net = GraphBuilder()
    graph = net.build(net.conv(net.input("batch", 4, 8, 8), 4, name="layer"))
    recipe = PINNED | {"activations": {"bits": 8, "observer": observer}}
    job = qcore.start(graph, samples, recipe=recipe, passes=passes, batch_size=4)
    job.run_through("calibrate")
    quantizer = job.config.input("layer", 0)
    histogram = quantizer.observed.histogram
    return job, quantizer, (float(histogram.counts.sum()) + histogram.zeros) / 256


def noise(count):
    return torch.randn(count, 4, 8, 8, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("count", [400, 2000])
def test_samples_that_no_longer_move_a_range_are_not_read(costly, count):
    job, early, seen = calibrated(noise(count))
    _, full, all_seen = calibrated(noise(count), ["calibrate:tolerance=0"])
    assert (seen, all_seen) == (128, job.samples.size)
    assert any("after 128 samples" in note for note in job.notes)
    assert float(early.scale) == pytest.approx(float(full.scale), rel=0.15)


def test_a_cheap_sweep_reads_every_sample():
    job, _, seen = calibrated(noise(600))
    assert seen == job.samples.size
    assert not any("settled" in note for note in job.notes)


def test_other_observers_see_every_sample(costly):
    job, _, seen = calibrated(noise(600), observer="percentile")
    assert seen == job.samples.size


def test_the_rounds_reach_every_part_of_sorted_data(costly):
    samples = noise(1024).clamp(-3, 3) * torch.linspace(0.1, 1, 1024)[:, None, None, None]
    _, quantizer, seen = calibrated(samples)
    assert seen < 1024
    assert quantizer.observed.histogram.high > 2.8


@pytest.mark.parametrize("position", [0, 333, 701, 999])
def test_a_sample_with_an_unusually_large_input_is_always_read(costly, position):
    samples = noise(1000)
    samples[position, 0, 0, 0] = 12
    _, quantizer, seen = calibrated(samples)
    assert seen < 1000
    assert quantizer.observed.histogram.high == 12


def test_the_sweep_goes_on_while_the_ranges_still_move(costly):
    assert calibrated(noise(1024), ["calibrate:tolerance=1e-9"])[2] > 128


@pytest.mark.parametrize("tolerance", ["-0.1", "1", "nan"])
def test_a_tolerance_that_is_no_share_is_refused(tolerance):
    with pytest.raises(InputError, match="tolerance"):
        calibrated(noise(8), [f"calibrate:tolerance={tolerance}"])
