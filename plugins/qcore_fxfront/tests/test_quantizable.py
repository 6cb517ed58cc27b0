import copy
import io
import runpy
from dataclasses import dataclass

import pytest
import torch
from safetensors.torch import load, save
from torch import nn

import qcore
from qcore.testing import assert_matches_runtime, run_in_runtime, sqnr
from qcore_fxfront import prepare, to_module
from qcore_fxfront.recording import Recording

FOUR_BITS = {"extends": "int8", "weights": {"bits": 4}, "passes": {"step-back": False}}


def calibrated(module, batches, **options):
    quantizable, _ = prepare(module, batches[0], **options)
    quantizable.mode = "calibrate"
    with torch.inference_mode():
        for batch in batches:
            quantizable(batch.clone())
        quantizable.mode = "quantized"
    return quantizable


def train(quantizable, x, target, steps, rate):
    optimizer = torch.optim.Adam(quantizable.parameters(), rate)
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.mse_loss(quantizable(x), target).backward()
        optimizer.step()


def exported(quantizable, x, path, **options):
    quantizable.export(path / "model.onnx", **options)
    return run_in_runtime(path / "model.onnx", {"x": x})["output"]


def test_calibrating_in_a_loop_gives_what_quantize_does(net, images, tmp_path):
    quantizable, result, x = calibrated(net, images), qcore.quantize(net, images), images[0]
    expected = result.run({"x": x})["output"]
    assert 25 < sqnr(net(x), expected) < 70
    for found in (quantizable(x), to_module(result)(x), exported(quantizable, x, tmp_path)):
        assert sqnr(expected, found) > sqnr(net(x), expected) + 10
    for port, quantizer in quantizable.result().config.items():
        assert quantizer.codes is None or torch.equal(quantizer.codes, result.config.input(*port[::2]).codes)
    quantizable.mode = "float"
    assert sqnr(net(x), quantizable(x)) > 80


def test_scales_are_asked_for_before_they_are_needed(net, images, tmp_path):
    quantizable, _ = prepare(net, images[0])
    with pytest.raises(qcore.InputError, match="not calibrated"):
        quantizable.mode = "quantized"
    with pytest.raises(qcore.InputError, match="not calibrated"):
        quantizable.export(tmp_path / "model.onnx")
    with pytest.raises(qcore.InputError, match='did you mean "calibrate"'):
        quantizable.mode = "calib"
    with pytest.raises(qcore.InputError, match='"mask" is given twice, or was not in the example'):
        quantizable(images[0], mask=images[0])
    assert quantizable.mode == "float"


@pytest.mark.parametrize("fuse", [True, False])
def test_dropout_and_unfused_batchnorm_follow_train_when_quantized(net, images, fuse):
    quantizable, x = calibrated(net, images, fuse=fuse), images[0]
    assert torch.equal(quantizable(x), quantizable(x))
    before = copy.deepcopy(quantizable.state_dict())
    quantizable.train()
    assert not torch.equal(quantizable(x), quantizable(x))
    changed = {key for key, value in quantizable.state_dict().items() if not torch.equal(value, before[key])}
    changed = {key for key in changed if not key.endswith("_extremes")}
    assert ("stem.1.running_mean" in changed) == bool(changed) == (not fuse)


def test_training_at_four_bits_learns_weights_and_steps_and_exports_them(net, images, tmp_path):
    pytest.importorskip("onnxruntime", minversion="1.23")  # older ones cannot widen 4-bit codes
    quantizable, x = calibrated(net, images, recipe=FOUR_BITS), images[0]
    target, earlier = torch.randn(4, 4), quantizable.result()
    untrained = earlier.run({"x": x})["output"]
    train(quantizable, x, target, 30, 3e-3)
    assert sqnr(target, quantizable(x)) > sqnr(target, untrained) + 3
    assert all(weight.grad is not None and weight.grad.any() for weight in quantizable.parameters())
    scales = [result.config.input("layer1.0.conv1", 1).scale for result in (earlier, quantizable.result())]
    assert not torch.allclose(*scales)
    assert sqnr(quantizable(x), exported(quantizable, x, tmp_path)) > 40
    assert torch.equal(earlier.run({"x": x})["output"], untrained)
    assert torch.equal(quantizable.graph.constants["fc.weight"], quantizable.fc.weight)


def test_training_keeps_the_bound_on_pairs_of_codes(net, images):
    quantizable = calibrated(net, images)
    with torch.no_grad():
        quantizable.layer1[0].conv1.weight.mul_(1.7)
    result = quantizable.result()
    quantizer = result.config.input("layer1.0.conv1", 1)
    rows = quantizer.spec.rows(quantizer.encode(result.graph.constants["layer1.0.conv1.weight"]).float())
    assert quantizer.spec.pair_bound
    assert 120 < (rows[:, ::2] + rows[:, 1::2]).abs().max() <= 128
    assert sqnr(quantizable(images[0]), result.run({"x": images[0]})["output"]) > 60


def test_a_state_dict_restores_a_trained_module_without_calibration(net, images):
    quantizable, x = calibrated(net, images, recipe=FOUR_BITS), images[0]
    train(quantizable, x, torch.randn(4, 4), 2, 1e-2)
    fresh, _ = prepare(net, x)
    fresh.load_state_dict(load(save(quantizable.state_dict())))
    fresh.mode = "quantized"
    assert torch.equal(fresh(x), quantizable(x))
    assert torch.equal(fresh.result().run({"x": x})["output"], quantizable.result().run({"x": x})["output"])
    other, _ = prepare(nn.Conv2d(3, 4, 1), x)
    with pytest.raises(qcore.InputError, match="another model"):
        other.load_state_dict(quantizable.state_dict())


def test_copies_are_independent(net, images):
    quantizable, x, file = calibrated(net, images), images[0], io.BytesIO()
    expected = quantizable(x)
    torch.save(quantizable, file)
    file.seek(0)
    for twin in (copy.deepcopy(quantizable), torch.load(file, weights_only=False)):
        assert torch.equal(twin(x), expected)
        train(twin, x, torch.randn(4, 4), 1, 1e-2)
        assert sqnr(twin(x), twin.result().run({"x": x})["output"]) > 60
        assert torch.equal(quantizable(x), expected)


@dataclass(frozen=True)
class Negate:
    def run(self, job):
        job.graph = job.graph.copy()
        last, inner = job.graph.producer("output"), job.graph.unique_name("inner")
        job.graph.rewire(last, outputs=[inner])
        job.graph.add("Neg", [inner], ["output"])


def test_apply_changes_the_graph_the_module_and_the_source(net, images, tmp_path):
    quantizable, graph = prepare(net, images[0], folder=tmp_path)
    weight, x = quantizable.fc.weight, images[0]
    quantizable.apply([qcore.PassEntry("negate", Negate)])
    written = runpy.run_path(str(tmp_path / "Net.py"))["Net"]()
    for found in (quantizable(x), written(x), qcore.Executor(graph).run({"x": x})["output"]):
        assert sqnr(-net(x), found) > 80
    assert quantizable.fc.weight is weight
    assert isinstance(quantizable.drop, nn.Dropout)
    seen = []
    quantizable.apply(seen.append)
    assert quantizable.fc in seen


def test_a_calibrated_module_is_calibrated_again_after_a_rewrite(net, images):
    quantizable = calibrated(net, images).apply([qcore.PassEntry("negate", Negate)])
    assert 25 < sqnr(-net(images[0]), quantizable(images[0])) < 70


def test_equalize_and_blocktune_work_on_a_captured_module(net, images):
    pytest.importorskip("onnxruntime", minversion="1.23")  # older ones cannot widen 4-bit codes
    pytest.importorskip("qcore_equalize")
    pytest.importorskip("qcore_blocktune")
    with torch.no_grad():
        net.layer1[0].conv1.weight[:4] *= 30
    quantizable, _ = prepare(net, images[0], recipe={"weights": {"bits": 4}})
    layer, x = quantizable.layer1[0].conv1, images[0]

    def spread():
        peaks = layer.weight.detach().abs().amax((1, 2, 3))
        return peaks.max() / peaks.min()

    before = spread()
    quantizable.apply(["equalize"], images)
    assert spread() < before / 2
    assert sqnr(net(x), quantizable(x)) > 80
    quantizable.apply(["calibrate"], images).mode = "quantized"
    nearest = sqnr(net(x), quantizable(x))
    quantizable.apply(["blocktune:iterations=60"], images)
    assert sqnr(net(x), quantizable(x)) > nearest
    assert_matches_runtime(quantizable.result(), [{"x": x}])


def test_a_transformer_calibrates_on_several_lengths_and_trains(tmp_path):
    module = nn.TransformerEncoderLayer(64, 2, 128, batch_first=True).eval()
    quantizable, x = calibrated(module, [torch.randn(2, length, 64) for length in (5, 9, 16)]), torch.randn(3, 7, 64)
    assert 25 < sqnr(module(x), quantizable(x)) < 70
    assert sum(isinstance(layer, nn.Dropout) for layer in quantizable.modules()) == 3
    train(quantizable, x, x, 2, 1e-3)
    assert quantizable.linear1.weight.grad.any()
    assert_matches_runtime(quantizable.result(), [{"src": x}])


def test_a_long_calibration_keeps_a_bounded_spread():
    recording = Recording(limit=40)
    for index in range(500):
        recording.add({"x": torch.full((2,), index)}, 2)
    kept = [int(feed["x"][0]) for feed in recording]
    assert len(set(kept)) == 20
    assert 4 < sum(index >= 250 for index in kept) < 16


def test_the_export_follows_parameters_whose_storage_was_replaced(net, images, tmp_path):
    quantizable = calibrated(net, images)
    with torch.no_grad():
        quantizable.fc.weight.data = quantizable.fc.weight.data.flip(1)
        quantizable.export(tmp_path / "out.onnx")
        assert sqnr(quantizable(images[0]), run_in_runtime(tmp_path / "out.onnx", {"x": images[0]})["output"]) > 35


def test_averaged_weights_load_into_a_new_module(net, images):
    quantizable, averaging = calibrated(net, images), torch.optim.swa_utils
    mean = averaging.AveragedModel(quantizable, multi_avg_fn=averaging.get_ema_multi_avg_fn(0.9), use_buffers=True)
    for _ in range(3):
        mean.update_parameters(quantizable)
    fresh, _ = prepare(net, images[0])
    fresh.load_state_dict(mean.module.state_dict())
    fresh.mode = "quantized"
    assert sqnr(quantizable(images[0]), fresh(images[0])) > 40


def test_training_warns_of_an_operator_that_passes_no_gradient(images):
    quantizable, _ = prepare(nn.Sequential(nn.Conv2d(3, 4, 1), nn.Unfold(2), nn.Fold(12, 2)), images[0])
    with pytest.warns(UserWarning, match="Col2Im passes no gradient"):
        quantizable.train()(images[0])


def test_an_export_keeps_the_rules_of_another_backend(net, images, tmp_path, caplog):
    pytest.importorskip("qcore_targets")
    export = calibrated(net, images).export(tmp_path / "out.onnx", backend="openvino")
    assert "scales are chosen anew" in caplog.text
    assert not [note for note in export.notes if "breaks a rule" in note]


def test_a_module_prepared_for_the_dpu_keeps_its_narrow_biases(images, tmp_path):
    pytest.importorskip("qcore_targets")
    module = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 1)).eval()
    quantizable, x = calibrated(module, images, backend="dpu"), images[0]
    export = quantizable.export(tmp_path / "out.onnx")
    assert not [note for note in export.notes if "breaks a rule" in note]
    expected = qcore.quantize(module, images, "int8", "dpu").run({"input": x})["output"]
    assert torch.equal(quantizable(x), expected)
