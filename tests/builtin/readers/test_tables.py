import numpy as np
import onnx
import pytest
import torch

from qcore import InputError, ValueType, read_samples
from qcore.graph.reading import value_type

ROWS = [[1.5, -2, 3000], [4, 5.25, 6]]
IDS = ValueType(torch.int64, ("batch", "length"))


def joined(samples, name="x"):
    return torch.cat([feed[name] for feed in samples]).tolist()


@pytest.fixture
def read(model, tmp_path):
    def read_csv(content, options="", graph=None, name="data.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_samples(tmp_path / name, graph or model(x=("batch", 3)), reader=options and f"csv:{options}")

    return read_csv


@pytest.fixture
def write_parquet(tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")

    def write(**columns):
        parquet.write_table(arrow.table(columns), tmp_path / "data.parquet")
        return tmp_path / "data.parquet"

    return write


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("a,b,c\n1.5,-2,3e3\n4,5.25,6\n", ""),
        ("1.5,-2,3000\n4,5.25,6", "header=no"),
        ('\ufeff\r\n"a", "b", "c"\r\n"1.5", -2 ,+3000\r\n,,\r\n4,5.25,6\r\n\r\n', ""),
        ("a,b,c,\r1.5,-2,3000,\r4,5.25,6,\r", ""),
        ("\na;b, net;c\n1.5;-2;3000\n4;5.25;6\n", "delimiter=;"),
        ('"a;b",b,c\n1.5,\t-2,3000\n4,5.25,6\n', ""),
        ("1.5\t-2\t3000\n4\t5.25\t6\n", "delimiter=tab,header=no"),
        ("a;b;c\n1.500;-2;3000\n4;5.250;6\n", "delimiter=;,decimal=."),
        ("0,1,2\n1.5,-2,3000\n4,5.25,6\n", "header=yes"),
        (",0,1,2\n0,1.5,-2,3000\n1,4,5.25,6\n", "header=yes"),
        ("x,y,z\n1.5,-2,3000\n4,5.25,6\n", ""),
        ("400,410,420\n1.5,-2,3000\n4,5.25,6\n", "header=yes"),
        ("a,label,b,c\n1.5,cat,-2,3000\n4,,5.25,6\n", "drop=label"),
        ("1.5,-2,3000,cat\n4,5.25,6,dog\n", "header=no,drop=4"),
        ("c,b,id,a\n3000,-2,7,1.5\n6,5.25,8,4\n", "columns=a,b,c"),
        ("Export\na;b;c\n1,5;-2;3000\n4;5,25;6\n", "delimiter=;,decimal=,,skip=1"),
        ("é\tb\tc\n1.5\t-2\t3000\n4\t5.25\t6\n".encode("utf-16"), "delimiter=tab"),
    ],
)
def test_every_way_to_write_a_table_gives_its_rows(read, content, options):
    assert joined(read(content, options)) == ROWS


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("a,b,c,label\n1,2,3,0\n", "", r"has 4 columns \(a, b, c, label\).*csv:drop=label"),
        ("a|b|c\n1|2|3\n", "", r"line 1: .*csv:delimiter=\|"),
        ("a;b;c\n1,5;2;3\n", "", "line 1: .*csv:delimiter=;"),
        ("a\tb\tc\n1\t2\t3\n", "", "line 1: .*csv:delimiter=tab"),
        ("Export\na,b,c\n1,2,3\n", "", r"1 column \(Export\).*skip=LINES"),
        ("Export,,\na,b,c\n1,2,3\n", "drop=c", 'only "Export".*skip=LINES'),
        ("0,1,2\n4,5,6\n", "", "line 1: .*header=no if it is a sample"),
        ("a;b;c\n1.234;2;3\n", "delimiter=;", 'line 2, column "a": the point in "1.234" may group thousands'),
        ("a;b;c\n1,5;2;3\n", "delimiter=;", '"1,5" is no number.*decimal=,'),
        ("a,b,c\n1,2,3\n1,5,2,3\n", "", "line 3: it has 4 cells, and the first row has 3"),
        ('a,b,c\n1,2,3\n"1,234",2,3\n', "", 'line 3, column "a": "1,234" is no number'),
        ("a;b;c\n1.234;2;3\n", "delimiter=;,decimal=,", '"1.234" has a point'),
        ("a,b,c\n1,,3\n", "", 'line 2, column "b": it is empty'),
        ("a,b,c\n1,nan,3\n", "", "sample 0 .* has NaN"),
        ("1,n/a,3\n1,2,3\n", "header=no", '"n/a" is no number'),
        ('a,b,c\n1,2,"3\n', "", "line 2"),
        ("a,a,c\n1,2,3\n", "", 'two columns called "a"'),
        ("a,b,c\n1,2,3\n", "drop=C", 'no column "C"; did you mean "c"'),
        ("a,b,é\n1,2,3\n".encode("cp1252"), "", "not valid UTF-8 in line 1, at byte 5"),
        ("a,b,c\n", "", "no samples"),
        ("", "", "no samples"),
    ],
)
def test_what_could_be_misread_is_refused_with_its_place(read, content, options, message):
    with pytest.raises(InputError, match=message):
        read(content, options)


@pytest.mark.parametrize(("last", "is_noted"), [("Total,5.5,7,9", True), ("z,5.5,7,8", False)])
def test_a_row_of_totals_is_noted(read, last, is_noted):
    samples = read(f"id,a,b,c\nx,1.5,2,3\ny,4,5,6\n{last}\n", "drop=id")
    assert any("is the sum of the others" in note for note in samples.notes) == is_noted


def test_columns_feed_the_inputs_of_their_names(read, model):
    text = value_type(onnx.helper.make_tensor_type_proto(onnx.TensorProto.STRING, ["batch", 1]))
    graph = model(age=("batch", 1), id=ValueType(torch.int64, ("batch",)), city=text)
    samples = read(f"city\tid\tlabel\tage\nKöln\t{2**53 + 1}\tx\t30.5\n007\t2\ty\t41\n", graph=graph, name="a.tsv")
    assert (joined(samples, "age"), joined(samples, "id")) == ([[30.5], [41]], [2**53 + 1, 2])
    assert samples[0]["city"].tolist() == [["Köln"], ["007"]]
    assert samples.notes[0] == "columns: age, id, city; ignored label"


def test_a_long_table_takes_the_models_shape_and_a_limit_spreads_over_it(model, tmp_path):
    np.savetxt(tmp_path / "data.csv", x := np.arange(1000 * 4).reshape(1000, 4) + 0.5, delimiter=",", header="a,b,c,d")
    graph = model(x=("batch", 1, 2, 2))
    samples = read_samples(tmp_path, graph)
    assert (joined(samples), set(samples.sizes)) == (x.reshape(1000, 1, 2, 2).tolist(), {8})
    assert [row[0][0][0] // 400 for row in joined(read_samples(tmp_path, graph, limit=10))] == list(range(10))


def test_the_files_of_a_folder_are_held_to_the_first_ones_columns(model, tmp_path):
    (tmp_path / "1.csv").write_text("a,b,c\n1.5,-2,3000\n")
    (tmp_path / "2.csv").write_text("c,a,b\n6,4,5.25\n")
    assert joined(read_samples(tmp_path, model(x=("batch", 3)))) == ROWS
    (tmp_path / "3.csv").write_text("a,b,d\n1,2,3\n")
    with pytest.raises(InputError, match=r'3\.csv" has other columns'):
        read_samples(tmp_path, model(x=("batch", 3)))


def test_parquet_columns_or_a_list_make_one_input(model, write_parquet):
    graph, (a, b, c) = model(x=("batch", 3)), zip(*ROWS, strict=True)
    assert joined(read_samples(write_parquet(a=a, b=b, c=c), graph)) == ROWS
    assert joined(read_samples(write_parquet(a=a, b=b, y=["u", None], c=c), graph, reader="parquet:drop=y")) == ROWS
    assert joined(read_samples(write_parquet(label=[0, 1], embedding=ROWS), graph)) == ROWS
    assert joined(read_samples(write_parquet(x=[ROWS] * 300), model(x=("batch", 2, 3)))) == [ROWS] * 300


def test_parquet_lists_of_several_lengths_share_no_feed(model, write_parquet):
    ids = [[1, 2], [3, 4], [5, 6, 7], [8]]
    file = write_parquet(text=list("abcd"), ids=ids, mask=[[1] * len(row) for row in ids])
    samples = read_samples(file, model(ids=IDS, mask=IDS))
    assert [feed["ids"].tolist() for feed in samples] == [ids[:2], ids[2:3], ids[3:]]


@pytest.mark.parametrize("columns", [{"x": [[1, 2], None]}, {"x": [[1, 2], [1, None]]}, {"a": [1, 2], "b": [1, None]}])
def test_a_null_in_parquet_is_named(model, write_parquet, columns):
    with pytest.raises(InputError, match=r"sample 1 of .* is empty"):
        read_samples(write_parquet(**columns), model(x=("batch", 2)))


@pytest.mark.parametrize("declared", [("time",), (3,), (3, 1, 1)])
def test_each_row_is_a_whole_sample_for_a_model_without_a_batch_axis(read, model, write_parquet, declared):
    graph = model(x=declared)
    for samples in (read("a,b,c\n1.5,-2,3000\n4,5.25,6\n", graph=graph), read_samples(write_parquet(x=ROWS), graph)):
        assert (samples.size, samples[0]["x"].ndim) == (2, len(declared))
        assert [feed["x"].flatten().tolist() for feed in samples] == ROWS
