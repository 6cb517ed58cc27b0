"""A streaming model is judged with its own state fed back."""

import pytest
import torch

import qcore
from qcore.onnx import write_onnx
from qcore.testing import GraphBuilder, run_in_runtime, sqnr


def named(net, value, name):
    net.graph.add("Identity", [value], outputs=[name])
    return name


def resonator(given="state", returned="state_out", damping=1.0):
    """Its state turns at each step and hardly fades, so a small error in the turn builds up."""
    net = GraphBuilder()
    frame, state = net.input("batch", 64), net.input("batch", 64, name=given)
    turn = torch.linalg.qr(net.random(64, 64)).Q * 0.998 * damping
    new = net.op("Add", net.op("MatMul", state, turn), net.linear(frame, 64, bias=False))
    return net, net.build(named(net, net.linear(new, 64), "y"), named(net, new, returned))


def stream(run, frames):
    state, outputs = torch.zeros_like(frames[0]), []
    for frame in frames:
        values = run({"x": frame, "state": state})
        state = torch.as_tensor(values["state_out"])
        outputs.append(torch.as_tensor(values["y"]))
    return torch.stack(outputs)


def test_verify_fails_a_file_whose_error_only_builds_up_over_a_stream(tmp_path):
    (net, graph), fading = resonator(), resonator(damping=0.97)[1]
    write_onnx(fading, tmp_path / "fading.onnx")
    feeds = net.samples(8)
    assert sqnr(*(run_in_runtime(model, feeds[0])["y"] for model in (graph, fading))) > 30
    report = qcore.verify(graph, tmp_path / "fading.onnx", feeds)
    assert "over a stream of 128 steps" in report["failures"][0]
    assert report["outputs"][0]["stream_steps"] == 128


def test_step_back_mends_the_stream():
    net, graph = resonator()
    feeds, frames = net.samples(16, size=4), net.random(128, 2, 64)
    plain, mended = (qcore.quantize(graph, feeds, min_sqnr=30, passes={"step-back": on}) for on in (None, {}))
    expected = stream(qcore.Executor(graph).run, frames)
    assert sqnr(run_in_runtime(graph, feeds[0])["y"], plain.run(feeds[0])["y"]) > 33
    assert sqnr(expected, stream(plain.run, frames)) < 30 < sqnr(expected, stream(mended.run, frames))


def states_of(net, graph):
    return qcore.start(graph, net.samples(2, size=1)).evaluator.requirements().states


@pytest.mark.parametrize(
    ("given", "returned", "feeds_back"),
    [("h0", "hn", True), ("s", "next_s", True), ("mask", "mask_out", False), ("state", "action", False)],
)
def test_a_shape_that_fits_makes_no_state_unless_the_names_agree(given, returned, feeds_back):
    assert states_of(*resonator(given, returned)) == ({returned: given} if feeds_back else {})


def test_the_states_of_an_lstm_are_found_under_any_names():
    net = GraphBuilder()
    frames, first, second = (net.input(1, 1, 8, name=f"input_{number}") for number in range(3))
    inputs = [frames, net.random(1, 32, 8), net.random(1, 32, 8), "", "", first, second]
    y, hidden, cell = net.graph.add("LSTM", inputs, 3, hidden_size=8).outputs
    graph = net.build(net.linear(y, 4), named(net, cell, "output_1"), named(net, hidden, "output_2"))
    assert states_of(net, graph) == {"output_2": first, "output_1": second}


def test_a_stream_of_a_few_frames_is_no_surer_than_they_are():
    net, graph = resonator()
    job = qcore.start(graph, net.samples(12, size=1), recipe="w8")
    job.run_through("calibrate")
    streamed = job.evaluator.evaluate(job.samples[:8]).requirements["y"]
    assert streamed.streamed
    assert streamed.row()["uncertainty_db"] == pytest.approx(2 * streamed.sqnr.uncertainty_db * 4, abs=0.01)
