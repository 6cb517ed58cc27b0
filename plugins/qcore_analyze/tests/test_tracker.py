import copy
import csv
import io

import numpy as np
import pytest
import torch
from torch import nn

import qcore
from qcore.testing import GraphBuilder
from qcore_analyze import (
    ConsoleWriter,
    CovarianceWriter,
    CsvWriter,
    NpzWriter,
    PlotWriter,
    SaturationTracker,
    graph_saturation,
)


def eigenvalues(rows):
    return np.linalg.eigvalsh(np.cov(np.asarray(rows, np.float64), rowvar=False))[::-1]


def assert_spectrum(record, rows):
    expected = eigenvalues(rows)
    np.testing.assert_allclose(record.eigenvalues, expected, rtol=1e-5, atol=1e-7 * expected[0])


def track(module, batches, **settings):
    with SaturationTracker(module, **settings) as tracker:
        for batch in batches:
            module(batch)
    return tracker.results()


def small():
    return nn.Sequential(nn.Conv2d(3, 6, 3), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(24, 5))


def test_every_figure_follows_from_numpys_eigenvalues_of_all_five_batches():
    layer = nn.Linear(12, 10)
    batches = [torch.randn(7 + index, 12) * (index + 1) + 3 * index for index in range(5)]
    (record,) = track(layer, batches, threshold=0.9)
    rows = torch.cat([layer(batch) for batch in batches]).detach()
    expected = eigenvalues(rows)
    dimension = next(k for k in range(1, 11) if expected[:k].sum() >= 0.9 * expected.sum())
    assert_spectrum(record, rows)
    assert (record.width, record.observations, record.intrinsic_dimension) == (10, 45, dimension)
    assert record.saturation == pytest.approx(10 * dimension)
    assert record.simpson == pytest.approx(100 * ((expected / expected.sum()) ** 2).sum())
    assert record.trace == pytest.approx(expected.sum())
    assert record.log_determinant == pytest.approx(np.log(expected).sum())


@pytest.mark.parametrize(("rank", "offset"), [(0, 0.1), (1, 0), (1, 1e4)])
def test_a_layer_of_rank_one_has_dimension_one_and_a_constant_one_none(rank, offset):
    layer = nn.Linear(8, 16)
    layer.weight.data, layer.bias.data = torch.randn(16, rank) @ torch.randn(rank, 8), torch.full((16,), float(offset))
    (record,) = track(layer, torch.randn(5, 32, 8))
    assert record.intrinsic_dimension == rank
    assert record.simpson == pytest.approx(100 * rank, abs=0.01)


def test_a_very_wide_layer_is_bounded_with_one_notice(caplog):
    (record,) = track(nn.Linear(3, 20_000), torch.randn(5, 16, 3), max_width=200)
    assert (record.width, record.features, record.intrinsic_dimension) == (200, 20_000, 3)
    assert len(caplog.messages) == 1
    assert "20000 wide" in caplog.text


def test_the_default_cap_bounds_memory_too(caplog):
    with SaturationTracker(layer := nn.Linear(3, 20_000)):
        layer(torch.randn(2, 3))
    assert "only 4096" in caplog.text


@pytest.mark.parametrize(
    ("reduction", "reduce"),
    [
        ("channelwise", lambda y: y.transpose(0, 2, 1).reshape(-1, 4)),
        ("mean", lambda y: y.mean(2)),
        ("max", lambda y: y.max(2)),
        ("median", lambda y: np.median(y, 2)),
        ("flatten", lambda y: y.reshape(len(y), -1)),
    ],
)
def test_each_reduction_of_a_convolution(reduction, reduce):
    layer, batches = nn.Conv2d(3, 4, 3), torch.randn(3, 20, 3, 4, 5)
    (record,) = track(layer, batches, reduction=reduction)
    assert_spectrum(record, reduce(layer(batches.flatten(0, 1)).detach().flatten(2).double().numpy()))


def test_a_batch_larger_than_a_chunk_and_an_unbatched_image_count_whole():
    layer, batch = nn.Conv2d(3, 8, 1), torch.randn(7, 3, 80, 80) + torch.arange(7.0).reshape(7, 1, 1, 1)
    (record,) = track(layer, [batch[:6], batch[6]])
    assert_spectrum(record, layer(batch).detach().movedim(1, -1).flatten(0, 2))


def test_an_lstm_counts_every_step_but_no_padding():
    layer, sequences = nn.LSTM(3, 4, bidirectional=True), [torch.randn(length, 3) for length in (9, 6, 2)]
    rows = torch.cat([layer(sequence)[0] for sequence in sequences]).detach()
    for batches in (sequences, [nn.utils.rnn.pack_sequence(sequences)]):
        assert_spectrum(track(layer, batches)[0], rows)


def test_an_activation_in_place_does_not_reach_the_statistics():
    model, batch = small(), torch.randn(30, 3, 4, 4)
    assert_spectrum(track(model, [batch])[0], model[0](batch).detach().movedim(1, -1).flatten(0, 2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_outputs_gradients_and_the_random_state_are_untouched(dtype):
    model, batch = small().to(dtype), torch.randn(8, 3, 4, 4, dtype=dtype)

    def step():
        output = model(batch)
        return [output, *torch.autograd.grad(output.square().sum(), model.parameters()), torch.get_rng_state()]

    plain = step()
    with SaturationTracker(model, max_width=5):
        assert all(map(torch.equal, plain, step()))


def test_leaving_the_block_removes_every_hook_even_on_an_error():
    model = small()
    with pytest.raises(RuntimeError), SaturationTracker(model):
        model(torch.randn(1))
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def test_modes_and_periods_are_kept_apart():
    layer, (first, second, third) = nn.Linear(4, 3), torch.randn(3, 20, 4)
    with SaturationTracker(layer) as tracker:
        assert tracker.results() == []
        layer(first)
        with torch.inference_mode():
            layer.eval()(second[:10])
        layer(second[10:])
        tracker.step()
        closed = tracker.results()
        layer(third)
    assert [record.mode for record in closed] == ["train", "eval"]
    for record, batch in zip([*closed, *tracker.results()], (first, second, third), strict=True):
        assert_spectrum(record, layer(batch).detach())


def test_the_interval_counts_batches_and_not_calls_of_a_shared_layer():
    layer = nn.Linear(4, 4)
    (record,) = track(nn.Sequential(layer, layer), [torch.randn(size, 4) for size in (1, 2, 4, 8, 16)], interval=2)
    assert record.observations == 2 * (1 + 4 + 16)


@pytest.mark.parametrize("layers", ["3", ["[3]"], lambda name, module: isinstance(module, nn.Linear)])
def test_the_filter(layers):
    assert [record.layer for record in track(small(), [torch.randn(4, 3, 4, 4)], layers=layers)] == ["3"]


def test_a_copy_of_the_module_is_not_counted():
    with SaturationTracker(layer := nn.Linear(4, 3)) as tracker:
        copy.deepcopy(layer)(torch.randn(5, 4))
    assert tracker.results() == []


def test_overflowed_rows_and_other_widths_are_left_out_with_a_notice(caplog):
    layer, batch = nn.Conv1d(2, 2, 1), torch.randn(20, 2, 3)
    batch[0, 0, 0] = torch.inf
    (record,) = track(layer, [batch, torch.randn(5, 2, 4)], reduction="flatten")
    assert_spectrum(record, layer(batch[1:]).detach().flatten(1))
    assert ["NaN" in message for message in caplog.messages] == [True, False]


def log_two_periods(writer, **settings):
    with SaturationTracker(model := small(), writer=writer, **settings) as tracker:
        model(torch.randn(30, 3, 4, 4))
        first = tracker.step()
        model(torch.randn(3, 3, 4, 4))
        return first, tracker.step(7)


@pytest.mark.parametrize(
    ("method", "endings"),
    [
        ("cumvar99", ["percent_saturation-cumvar99"]),
        ("simpson_di", ["percent_saturation-simpson_di"]),
        ("all", ["percent_saturation-cumvar99", "percent_saturation-simpson_di", "trace", "log_determinant"]),
    ],
)
def test_tensorboard_reads_back_what_was_logged(method, endings, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(tmp_path) as writer:
        periods = log_two_periods(writer, method=method, reduction="mean")
    events = EventAccumulator(str(tmp_path)).Reload()
    tags = {f"train-{layer}-{end}" for layer in ("0_mean", "3") for end in [*endings, "intrinsic_dimensionality"]}
    assert set(events.Tags()["scalars"]) == tags
    expected = [period[1].simpson if method == "simpson_di" else period[1].saturation for period in periods]
    logged = events.Scalars(f"train-3-{endings[0]}")
    assert [event.step for event in logged] == [0, 7]
    assert [event.value for event in logged] == pytest.approx(expected)


def test_a_writer_of_your_own_needs_one_method_and_may_be_a_list():
    class Steps(list):
        def add_records(self, records, step):
            self.append((step, len(records)))

    log_two_periods(steps := Steps())
    assert steps == [(0, 2), (7, 2)]


def test_three_writers_at_once_hold_the_same(tmp_path):
    (tmp_path / "log.csv").write_text("an older run")
    stream = io.StringIO()
    periods = log_two_periods([CsvWriter(tmp_path / "log.csv"), NpzWriter(tmp_path / "log.npz"), ConsoleWriter(stream)])
    header, *rows = csv.reader((tmp_path / "log.csv").read_text().splitlines())
    rows = [(int(step), tag, float(value)) for step, tag, value in rows]
    assert rows[-1] == (7, "train-3-intrinsic_dimensionality", periods[1][1].intrinsic_dimension)
    with np.load(tmp_path / "log.npz") as arrays:
        assert list(zip(*(arrays[name] for name in header), strict=True)) == rows
    assert [line.split()[2] for line in stream.getvalue().splitlines()] == [tag for _, tag, _ in rows]
    assert len(rows) == 8


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"threshold": 99}, "such as 0.99"),
        ({"method": "simpson"}, 'did you mean "simpson_di"'),
        ({"reduction": "meen"}, 'did you mean "mean"'),
        ({"interval": 0}, "interval must be"),
        ({"max_width": 1.5}, "max_width must be"),
        ({"writer": "log.csv"}, "add_scalar"),
        ({"writer": [ConsoleWriter(), "plot"]}, "which a str lacks"),
        ({"max_samples": 0}, "max_samples must be"),
        ({"timesteps": "last_timestep"}, '"all" or "last"'),
        ({"layers": "conv*"}, "matches no layer"),
        ({"module": nn.ReLU()}, "no linear"),
        ({"module": "model.onnx"}, "takes an nn.Module"),
    ],
)
def test_a_wrong_setting_names_its_cause(settings, message):
    with pytest.raises(qcore.InputError, match=message):
        SaturationTracker(**{"module": small(), **settings})


def test_a_graph_gives_what_the_same_module_gives():
    model, net, batches = small().eval(), GraphBuilder(), list(torch.randn(3, 10, 3, 4, 4))
    conv, linear = ([p.detach() for p in model[index].parameters()] for index in (0, 3))
    value = net.op("Flatten", net.op("Relu", net.op("Conv", net.input("batch", 3, 4, 4), *conv, name="0")))
    graph = net.build(net.op("Gemm", value, *linear, transB=1, name="3"))
    for found, expected in zip(graph_saturation(graph, batches), track(model, batches), strict=True):
        assert (found.layer, found.mode, found.reduction) == (expected.layer, "eval", expected.reduction)
        np.testing.assert_allclose(found.eigenvalues, expected.eigenvalues, rtol=1e-4)


def test_a_graphs_lstm_has_both_directions_side_by_side():
    net = GraphBuilder()
    weights = net.random(2, 16, 3), net.random(2, 16, 4)
    graph = net.build(net.op("LSTM", net.input(9, 5, 3), *weights, hidden_size=4, direction="bidirectional"))
    feeds = net.samples(1)
    (steps,) = qcore.Executor(graph).run(feeds[0]).values()
    assert_spectrum(graph_saturation(graph, feeds)[0], torch.cat([steps[:, 0], steps[:, 1]], -1).flatten(0, 1))


@pytest.mark.parametrize("batch_first", [False, True])
def test_the_last_time_step_is_torchs_final_hidden_state(batch_first):
    layer, batch = nn.GRU(3, 4, num_layers=2, batch_first=batch_first), torch.randn(9, 7, 3)
    packed = nn.utils.rnn.pack_sequence([torch.randn(n, 3) for n in (2, 9, 1, 6, 4, 5)], enforce_sorted=False)
    for batches in ([batch], [packed], list(batch)):
        finals = torch.vstack([layer(each)[1][-1] for each in batches]).detach()
        assert_spectrum(track(layer, batches, timesteps="last")[0], finals)
        assert_spectrum(track(layer, batches, timesteps="last", max_samples=5)[0], finals[:5])


def test_a_cell_says_that_it_has_no_last_step(caplog):
    (record,) = track(nn.LSTMCell(3, 4), torch.randn(2, 5, 3), timesteps="last")
    assert record.observations == 10
    assert "is a cell" in caplog.text


@pytest.mark.parametrize("lengths", [[], [torch.tensor([9, 2, 5, 1, 7], dtype=torch.int32)]])
def test_a_graphs_last_time_step_is_its_final_hidden_state(lengths):
    net = GraphBuilder()
    weights = net.random(1, 16, 3), net.random(1, 16, 4), net.random(1, 32)
    graph = net.build(net.op("LSTM", net.input(9, 5, 3), *weights, *lengths, hidden_size=4))
    feeds = net.samples(1)
    (steps,) = qcore.Executor(graph).run(feeds[0]).values()
    finals = [steps[length - 1, 0, row].numpy() for row, length in enumerate(lengths[0] if lengths else [9] * 5)]
    (record,) = graph_saturation(graph, feeds, timesteps="last", covariance=True)
    np.testing.assert_allclose(record.covariance, np.cov(finals, rowvar=False), atol=1e-7)


def test_the_cap_takes_the_first_samples_of_each_mode_and_period():
    layer = nn.Conv1d(3, 4, 1)
    with SaturationTracker(layer, max_samples=10) as tracker:
        for _ in range(2):
            data = torch.randn(2, 21, 3, 5)
            for training, samples in zip((True, False), data, strict=True):
                outputs = [layer.train(training)(batch) for batch in samples.split(7)]
                assert_spectrum(tracker.results()[-1], torch.cat(outputs)[:10].detach().mT.flatten(0, 1))
            tracker.step()


def test_the_cap_counts_sequences_and_not_their_steps():
    layer, sequences = nn.LSTM(3, 4), [torch.randn(length, 3) for length in (4, 9, 6)]
    packed = nn.utils.rnn.pack_sequence(sequences, enforce_sorted=False)
    assert_spectrum(track(layer, [packed], max_samples=2)[0], torch.cat([layer(x)[0] for x in sequences[:2]]).detach())


def test_the_exported_covariance_is_numpys(tmp_path):
    layer, batches = nn.Linear(8, 6), torch.randn(2, 20, 8) + 5
    assert track(layer, batches)[0].covariance is None
    with SaturationTracker(layer, writer=CovarianceWriter(tmp_path / "new"), max_width=4) as tracker:
        rows = []
        for batch in batches:
            rows.append(layer(batch).detach().double().numpy())
            tracker.step()
    for step, values in enumerate(rows):
        with np.load(tmp_path / "new" / f"step-{step}.npz") as arrays:
            expected = np.cov(values[:, arrays["indices-train-Linear"]], rowvar=False)
            np.testing.assert_allclose(arrays["train-Linear"], expected, atol=1e-12)
    with pytest.raises(qcore.InputError, match="cannot make the folder"):
        CovarianceWriter(tmp_path / "new" / "step-0.npz")


def test_the_plots_and_the_average_show_known_ranks(tmp_path):
    """Both layers pass on data of rank 1 and then 2, in widths of 4 and 8."""
    model = nn.Sequential(nn.Linear(4, 4, bias=False))
    model.add_module("</script><b>", nn.Linear(4, 8, bias=False))
    for layer in model:
        nn.init.eye_(layer.weight)
    plots, stream = PlotWriter(tmp_path / "plots.html"), io.StringIO()
    with SaturationTracker(model, writer=[plots, ConsoleWriter(stream)], average=True) as tracker:
        for rank in (1, 2):
            model(torch.cat([torch.eye(4)[:rank], -torch.eye(4)[:rank]]))
            tracker.step(10 * rank)
    assert [line.split() for line in stream.getvalue().splitlines() if "average" in line] == [
        ["10", "18.75", "train-average_saturation-cumvar99"],
        ["20", "37.5", "train-average_saturation-cumvar99"],
    ]
    escaped = "&lt;/script&gt;&lt;b&gt;"
    assert {trace.name: (trace.x, trace.y) for trace in plots.figure().data} == {
        "train, step 20: average 37.5%": (("0", escaped), (50, 25)),
        "average of train": ((10, 20), (18.75, 37.5)),
        "train: 0": ((10, 20), (25, 50)),
        f"train: {escaped}": ((10, 20), (12.5, 25)),
    }
    page = plots.path.read_text(encoding="utf-8")
    assert "[18.75,37.5]" in page
    assert "</script><b>" not in page
