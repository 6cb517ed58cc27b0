import re
from dataclasses import dataclass, replace

import pytest

import qcore
from qcore import InputError
from qcore.pipeline import load_recipe
from qcore.testing import GraphBuilder

TEXT = """\
extends = "int8"
min_sqnr = 5

[activations]
bits = 8
observer = "percentile:percentile=99.9"

[[rules]]
name = "head*"
weights = { bits = 4, granularity = "tensor", power_of_two = true }
activations = { observer = "kl" }

[[rules]]
position = "first"
activations = { input_range = [-2, 2] }

[[rules]]
type = "MatMul"
weights = "float"

[passes]
step-back = false
bias-correction = { samples = 4 }
"""


@pytest.fixture
def net():
    net = GraphBuilder()
    net.build(net.linear(net.conv(net.conv(net.input(1, 8, 8, 8), 8, name="stem"), 8, name="head.0"), 8))
    return net


def written(folder, content, name="mine.toml"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


def test_rules_reach_the_layers_that_they_name(net, tmp_path):
    result = qcore.quantize(net.graph, net.samples(), written(tmp_path, TEXT))
    weights = [layer["weights"] for layer in result.report["layers"]]
    assert weights == ["int8 per channel", "int4 per tensor, power of two", "float"]
    assert float(result.config.input("stem").scale) == pytest.approx(4 / 255)
    assert result.config.output("stem").observer == "kl"
    assert "step-back" not in result.report["passes"]


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n"),
        re.sub(r'"(int8|tensor|kl|first|float)"', lambda found: found[0].title(), TEXT),
    ],
    ids=["bom", "utf-16", "crlf", "letter case"],
)
def test_a_recipe_reads_the_same_however_it_was_saved(content, tmp_path):
    assert load_recipe(written(tmp_path, content)) == load_recipe(written(tmp_path, TEXT))


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("min_sqnr", "min_snr", '"min_snr"; did you mean "min_sqnr"'),
        ("bits = 8", "bit = 8", r'in \[activations\]: .*did you mean "bits"'),
        ("bits = 4", 'bits = "four"', "in rule 1: .*a whole number"),
        ("bits = 4", "bits = 40", "in rule 1: .*from 2 to 16"),
        ('"kl"', '"k1"', 'in rule 1: there is no observer "k1"'),
        ("position", "postion", 'in rule 2: .*did you mean "position"'),
        ("step-back", "stepback", r'in \[passes\]: .*did you mean "step-back"'),
        ("samples", "sample", r'in \[passes\]: .*did you mean "samples"'),
        ('"int8"', '"int9"', 'did you mean "int8"'),
        ('"int8"', '"mine.toml"', "extends itself"),
        ("[-2, 2]", "[2, -2]", "must be finite and rise"),
        ("[passes]", "[passes", "not valid TOML.*line 21"),
        ('"MatMul"', '["MatMul", "Gem"]', 'no operator of type "Gem"'),
        ('"head*"', "[]", 'in rule 1: "name" is empty'),
        ("bits = 4", "input_range = [0, 1]", "in rule 1: .*belongs under activations"),
        ("head*", "haed*", 'matches no layer; did you mean "head.0"'),
        ('"MatMul"', '"MatMull"', 'did you mean "MatMul"'),
    ],
)
def test_a_mistake_is_named_with_its_place(net, tmp_path, right, wrong, message):
    with pytest.raises(InputError, match=message):
        qcore.start(net.graph, net.samples(), recipe=written(tmp_path, TEXT.replace(right, wrong)))


def test_a_recipe_extends_a_file_beside_it_and_round_trips_as_data(tmp_path):
    parent = load_recipe(written(tmp_path, TEXT))
    child = load_recipe(written(tmp_path, 'extends = "mine.toml"\nmin_sqnr = 7', "child.toml"))
    assert child == replace(parent, name="child", min_sqnr=7)
    assert load_recipe(child.to_dict()) == replace(child, name="custom")


@pytest.mark.parametrize("recipe", ["float", "w8", "int8-dynamic"])
def test_some_recipes_need_no_samples(net, recipe):
    assert "no samples were given" in str(qcore.quantize(net.graph, recipe=recipe))


def test_the_default_recipe_asks_for_samples(net):
    with pytest.raises(InputError, match="needs samples; give them with --data"):
        qcore.start(net.graph)


def test_passes_run_by_stage_then_by_after_and_before_then_as_asked(net):
    @dataclass(frozen=True)
    class Note:
        word: str = "-"

        def run(self, job):
            job.notes.append(self.word)

    entries = [
        qcore.PassEntry("late", Note, "finalize"),
        qcore.PassEntry("b", Note, after=["a"]),
        qcore.PassEntry("c", Note),
        qcore.PassEntry("a", Note),
        qcore.PassEntry("d", Note, before=["c"]),
    ]
    result = qcore.quantize(net.graph, recipe={"extends": "none"}, passes=[*entries, "late:word=end"])
    assert result.report["passes"] == ["a", "b", "d", "c", "late"]
    assert result.report["notes"][-1] == "end"


def test_another_width_over_fp8_means_integers():
    recipe = load_recipe({"extends": "fp8", "weights": {"bits": 4}})
    assert (recipe.weights.kind, recipe.weights.bits, recipe.activations.kind) == ("int", 4, "e4m3")


@pytest.mark.parametrize(
    ("type", "shapes", "attributes", "scales"),
    [
        ("GRU", [(5, 2, 64), (1, 96, 64), (1, 96, 32)], {"hidden_size": 32}, (1, 96, 2)),
        ("Conv", [(2, 64, 4, 4), (8, 64, 3, 3)], {}, (8, 2, 3, 3)),
        ("Conv", [(2, 32, 4, 4), (32, 1, 3, 3)], {"group": 32}, (32,)),
        ("ConvTranspose", [(2, 64, 4, 4), (64, 8, 3, 3)], {}, (2, 8, 3, 3)),
        ("MatMul", [(2, 64), (64, 8)], {}, (2, 8)),
    ],
)
def test_blocks_run_along_the_input_channels_where_there_are_enough(type, shapes, attributes, scales):
    net = GraphBuilder()
    y = net.op(type, net.input(*shapes[0]), *(net.random(*shape) for shape in shapes[1:]), name="layer", **attributes)
    result = qcore.quantize(net.build(y), recipe={"extends": "w8", "weights": {"bits": 4, "block": 32}})
    assert result.config.input("layer", 1).scale.shape == scales


def test_a_rule_with_static_ranges_needs_samples():
    net = GraphBuilder()
    recipe = {"extends": "w8", "rules": [{"type": "Conv", "activations": {"bits": 8}}]}
    with pytest.raises(InputError, match="needs samples"):
        qcore.quantize(net.build(net.conv(net.input(1, 8, 4, 4), 8)), recipe=recipe)


@pytest.mark.parametrize("passes", [int, [("calibrate", 3)], [None]])
def test_what_is_no_pass_is_refused(passes):
    net = GraphBuilder()
    with pytest.raises(InputError, match="a pass is a name"):
        qcore.quantize(net.build(net.op("Relu", net.input(2))), passes=passes)
