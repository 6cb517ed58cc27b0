"""Which samples are set apart, and that neither their order nor an odd one misleads a run."""

from dataclasses import replace
from itertools import chain

import pytest
import torch

import qcore
from qcore.testing import GraphBuilder, run_in_runtime, sqnr

STATIC = {"extends": "int8", "activations": {"bits": 8}}


def model(*shape):
    net = GraphBuilder()
    return net.build(net.linear(net.op("Relu", net.linear(net.input(*shape), 32)), 8))


def convolutions():
    net = GraphBuilder()
    return net.build(net.conv(net.op("Relu", net.conv(net.input("batch", 32, 8, 8), 32)), 32))


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def numbers(samples):
    return list(chain.from_iterable(samples.numbers))


def rows(samples):
    return torch.cat([feed["x"][:size] for feed, size in zip(samples, samples.sizes, strict=True)])


@pytest.mark.parametrize(("count", "apart"), [(1, 0), (15, 0), (16, 4), (64, 16), (256, 32), (512, 64), (2000, 128)])
def test_each_sample_is_either_worked_with_or_untouched_and_keeps_its_number(count, apart):
    data = noise(count, 16)
    job = qcore.start(model("batch", 16), data)
    assert job.untouched.size == apart
    assert numbers(job.untouched) == sorted(numbers(job.untouched))
    assert sorted(numbers(job.samples) + numbers(job.untouched)) == list(range(count))
    for part in filter(None, [job.samples, job.untouched]):
        assert rows(part).equal(data[numbers(part)])


def test_a_recipe_that_quantizes_nothing_sets_nothing_apart():
    job = qcore.start(model("batch", 16), noise(64, 16), recipe="float")
    assert (numbers(job.samples), job.untouched.size) == (list(range(64)), 0)


@pytest.mark.parametrize("form", ["array", "loader"])
def test_samples_are_picked_one_by_one_across_sorted_classes(form):
    data = noise(256, 16)
    job = qcore.start(model("batch", 16), data if form == "array" else list(data.split(32)))
    for part in (job.untouched, job.held_out()):
        assert part.size == 32
        assert len({number // 32 for number in numbers(part)}) >= 7


def test_a_fixed_batch_is_filled_only_once_in_each_part():
    job = qcore.start(model(6, 16), noise(100, 16))
    assert job.untouched.size == 25
    for part in (job.samples, job.untouched):
        assert {len(feed["x"]) for feed in part} == {6}
        assert len(part) == -(-part.size // 6)


def test_a_batch_size_that_is_baked_into_the_model_is_kept():
    net = GraphBuilder()
    graph = net.build(net.op("Reshape", net.linear(net.input(4, 16), 8), torch.tensor([4, 8])))
    graph.inputs["x"] = replace(graph.inputs["x"], shape=("batch", 16))
    job = qcore.start(graph, list(noise(64, 16).split(4)))
    assert (job.untouched.sizes, job.samples.sizes) == ([4] * 4, [4] * 12)


def test_samples_of_a_model_without_a_batch_axis_stay_whole():
    job = qcore.start(model(16), list(noise(32, 16)))
    assert [feed["x"].shape for feed in job.untouched] == [(16,)] * 8


def test_no_copy_of_an_untouched_sample_is_worked_with_or_counted():
    job = qcore.start(model("batch", 16), noise(64, 16).repeat(3, 1))
    assert job.untouched.size == 16
    assert set(rows(job.untouched)[:, 0].tolist()).isdisjoint(rows(job.samples)[:, 0].tolist())


def test_a_text_is_the_same_sample_however_it_is_padded():
    net = GraphBuilder()
    ids = net.input("batch", "length", name="input_ids", dtype=torch.int64)
    net.input("batch", "length", name="attention_mask", dtype=torch.int64)
    graph = net.build(net.linear(net.op("Gather", net.random(200, 16), ids), 16))
    texts = torch.randint(1, 200, (32, 6), generator=torch.Generator().manual_seed(0))
    feeds = [{"input_ids": x, "attention_mask": x.sign()} for x in (texts, torch.nn.functional.pad(texts, (0, 4)))]
    job = qcore.start(graph, feeds)
    apart = numbers(job.untouched)
    assert len(apart) == 8
    assert set(range(64)) - set(numbers(job.samples)) == {*apart, *(number + 32 for number in apart)}


def test_copies_do_not_crowd_the_other_samples_out_of_a_check():
    job = qcore.start(model("batch", 16), noise(12, 16).repeat_interleave(40, 0))
    assert len(rows(job.held_out()).unique(dim=0)) == 12
    assert job.warnings[0].startswith("only 12 of the 480 samples differ")
    assert qcore.finish(job).report["too_few"]


def test_the_order_of_the_samples_does_not_change_the_file(tmp_path):
    data = noise(96, 32, 8, 8) * torch.linspace(0.5, 2, 96)[:, None, None, None]
    shuffled = data[torch.randperm(96, generator=torch.Generator().manual_seed(0))]
    for name, samples in {"sorted": data, "shuffled": shuffled}.items():
        qcore.quantize(convolutions(), samples, STATIC).export(tmp_path / f"{name}.onnx")
    assert (tmp_path / "sorted.onnx").read_bytes() == (tmp_path / "shuffled.onnx").read_bytes()


def test_a_continued_run_sets_the_same_samples_apart():
    data = noise(64, 16)
    job = qcore.start(model("batch", 16), data)
    continued = qcore.start(qcore.finish(job), data)
    assert numbers(continued.untouched) == numbers(job.untouched)


@pytest.mark.parametrize(("count", "factor"), [(5, 20), (2, 20), (1, 255)])
def test_odd_samples_are_named_and_the_file_serves_them_and_the_rest(count, factor, tmp_path):
    graph, data, fresh = convolutions(), noise(256, 32, 8, 8), noise(8, 32, 8, 8, seed=1)
    data[17 : 17 + count] *= factor
    job = qcore.start(graph, data)
    assert "sample 17" in job.warnings[0]
    assert job.odd.intersection(numbers(job.held_out()))
    assert bool(job.odd.intersection(numbers(job.untouched))) == (count > 1)
    qcore.finish(job).export(tmp_path / "q.onnx")
    (name,) = graph.outputs
    for feed in ({"x": fresh}, {"x": fresh * factor}):
        assert sqnr(run_in_runtime(graph, feed)[name], run_in_runtime(tmp_path / "q.onnx", feed)[name]) > 20


@pytest.mark.parametrize(("change", "is_warned"), [(0.02, True), (0.3, False)])
def test_the_frames_of_one_scene_are_told_from_varied_pictures(change, is_warned):
    frames = noise(1, 32, 8, 8) + change * noise(16, 32, 8, 8, seed=1)
    assert any("hardly differ" in warning for warning in qcore.start(convolutions(), frames).warnings) == is_warned


@pytest.mark.parametrize("count", [64, 32])
def test_a_continued_run_says_that_other_samples_may_have_been_used(count):
    data = noise(64, 16)
    notes = qcore.start(qcore.quantize(model("batch", 16), data), data[:count]).notes
    assert any("not untouched" in note for note in notes) == (count != 64)
