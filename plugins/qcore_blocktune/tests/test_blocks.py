import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import qcore
from qcore.testing import GraphBuilder
from qcore_blocktune import split_into_blocks

STATIC = {"weights": {"bits": 8}, "activations": {"bits": 8}}


def placed(graph, feeds, recipe=STATIC, **settings):
    job = qcore.start(graph, feeds[:1], recipe=recipe, **settings)
    job.run_through("place")
    return job.graph, job.config


def names(blocks):
    return [[layer.name for layer in block.layers] for block in blocks]


def test_natural_blocks_are_the_residual_units(resnet):
    blocks = split_into_blocks(*placed(*resnet()))
    assert names(blocks) == [["stem"], ["unit0.a", "unit0.b"], ["unit1.a", "unit1.b"], ["head"]]
    assert [operation.type for operation in blocks[1].operations] == ["Conv", "Relu", "Conv", "Add", "Relu"]
    assert blocks[1].outputs == blocks[2].inputs


def test_a_transformer_splits_into_halves_whatever_masks_and_presents_are_alive(decoder):
    blocks = split_into_blocks(*placed(*decoder(), recipe="w8"))
    halves = [[f"{layer}.{part}" for part in half] for layer in "01" for half in ("qkvo", ["up", "down"])]
    assert names(blocks) == [*halves, ["head"]]
    assert [block.operations[-1].name for block in blocks[:2]] == ["0.attended", "0.fed"]
    assert (len(blocks[0].inputs), len(blocks[0].outputs)) == (3, 3)


def test_a_block_closes_at_the_last_join_that_its_size_allows(resnet):
    blocks = split_into_blocks(*placed(*resnet(units=3)), size=4)
    assert [len(block.layers) for block in blocks] == [3, 4, 1]


def test_a_shortcut_from_the_input_counts_as_a_hidden_state():
    net = GraphBuilder()
    x = net.input("batch", 4, 6, 6)
    joined = net.op("Add", net.conv(net.conv(x, 4, name="a"), 4, name="b"), x)
    graph = net.build(net.conv(joined, 4, name="c"))
    assert names(split_into_blocks(*placed(graph, net.samples()))) == [["a", "b"], ["c"]]


def test_a_long_skip_connection_does_not_make_one_block_of_all_under_it():
    net = GraphBuilder()
    x = skip = net.conv(net.input("batch", 4, 6, 6), 4)
    for _ in range(20):
        x = net.op("Relu", net.conv(x, 4))
    graph = net.build(net.op("Add", x, skip))
    assert len(split_into_blocks(*placed(graph, net.samples()))) == 21


def test_overlapping_blocks_start_at_every_layer(resnet):
    blocks = split_into_blocks(*placed(*resnet()), size=2, overlap=True)
    assert [block.name for block in blocks] == ["stem", "unit0.a", "unit0.b", "unit1.a", "unit1.b", "head"]
    assert "unit0.b" in names(blocks)[1]


def test_layers_keeps_the_blocks_that_hold_a_match(resnet):
    graph, config = placed(*resnet())
    assert names(split_into_blocks(graph, config, layers=["*1.b", "stem"])) == [["stem"], ["unit1.a", "unit1.b"]]
    with pytest.raises(qcore.InputError, match=r'"haed" matches no quantized layer; did you mean "head"'):
        split_into_blocks(graph, config, layers="haed")
    with pytest.raises(qcore.InputError, match="at least 1"):
        split_into_blocks(graph, config, size=0)


def test_a_float_layer_starts_no_block(resnet):
    blocks = split_into_blocks(*placed(*resnet(), keep_float=["stem", "unit1.a"]))
    assert names(blocks) == [["unit0.a", "unit0.b"], ["unit1.b"], ["head"]]


@given(st.lists(st.tuples(st.sampled_from(["Conv", "Relu", "Add"]), st.integers(1, 3)), max_size=14), st.integers(1, 3))
def test_blocks_of_any_graph_are_disjoint_shallow_complete_and_runnable(steps, size):
    net = GraphBuilder()
    values = [net.conv(net.input("batch", 2, 3, 3), 2)]
    for kind, back in steps:
        other = values[-min(back, len(values))]
        operands = [values[-1], other] if kind == "Add" else [values[-1]]
        values.append(net.conv(other, 2) if kind == "Conv" else net.op(kind, *operands))
    feed = net.samples(1)[0]
    graph, config = placed(net.build(*(value for value in values if not net.graph.is_used(value))), [feed])
    blocks, executor = split_into_blocks(graph, config, size=size), qcore.Executor(graph)
    assert [layer for block in blocks for layer in block.layers] == executor.layers()
    for block in blocks:
        assert block.operations[0] is block.layers[0].operation
        depths = {}
        for operation in block.operations:
            assert set(config.fused(graph, operation)) <= set(block.operations)
            depth = max(depths.get(name, 0) for name in operation.inputs) + (operation.type == "Conv")
            depths[operation.outputs[0]] = depth
        assert max(depths.values()) <= size
        alone = block.run(executor.run(feed, block.inputs), quantized=False)
        assert all(torch.equal(alone[name], value) for name, value in executor.run(feed, block.outputs).items())


def test_a_watch_sees_each_layer_of_the_block_with_its_input_and_output(resnet):
    graph, feeds = resnet()
    graph, config = placed(graph, feeds)
    block, executor, seen = split_into_blocks(graph, config)[1], qcore.Executor(graph), []
    block.run(executor.run(feeds[0], block.inputs), quantized=False, watch=lambda *given: seen.append(given))
    assert [layer.name for layer, _, _ in seen] == ["unit0.a", "unit0.b"]
    for layer, x, y in seen:
        expected = torch.conv2d(x, layer.weight, layer.bias, padding=1)
        torch.testing.assert_close(y, expected)
