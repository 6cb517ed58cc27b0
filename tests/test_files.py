"""Text is Unicode, and a fault in it is named by its place."""

import pytest

from qcore import InputError
from qcore.files import read_lines, read_text, read_toml

LINE = "これは日本語です。\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_unicode_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (file := tmp_path / "a.txt").write_text(LINE * 1000, encoding, newline=newline)
    assert read_text(file, "text") == LINE * 1000


@pytest.mark.parametrize("lines", [0, 3, 292, 293, 5000])
@pytest.mark.parametrize(("encoding", "bad"), [("utf-8", b"\xff"), ("utf-8-sig", b"\x93"), ("utf-16", b"\xdc\xdc")])
def test_a_bad_byte_is_named_by_line_and_byte(tmp_path, lines, encoding, bad):
    good = (LINE * lines + "abc").replace("\n", "\r\n").encode(encoding)
    (file := tmp_path / "a.txt").write_bytes(good + bad + b"more" * 5000)
    with pytest.raises(InputError, match=rf'a\.txt" is not valid .* line {lines + 1}, at byte {len(good) + 1:,} '):
        read_text(file, "text")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ((LINE * 80).encode()[:-3], "ends inside a character in line 80, at byte 2,237"),
        (LINE.encode("shift-jis"), "not valid UTF-8 in line 1, at byte 1 .*save the file as UTF-8"),
        ("# café\n".encode("cp1252"), r"line 1, at byte 6 \(0xE9\)"),
        ("a = 1".encode("utf-16-le"), "NUL in line 1, as .* UTF-16 without a BOM"),
        (b"narrow = True", "not valid TOML.*line 1.*true and false in lower case"),
    ],
    ids=["cut", "shift-jis", "cp1252", "no bom", "True"],
)
def test_nothing_else_is_guessed(tmp_path, content, message):
    (file := tmp_path / "a.toml").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_toml(file, "recipe")


def test_a_long_line_comes_in_pieces(tmp_path):
    (file := tmp_path / "a.txt").write_text("abcdef\ng")
    assert list(read_lines(file, "text", 4)) == [(1, "abcd"), (1, "ef\n"), (2, "g")]
