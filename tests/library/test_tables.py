"""Bytes to cells: a label comes back as it was typed, or the file is refused."""

import csv
import io

import pytest

from fsl_fast._utils.errors import InputError
from fsl_fast.io.tables import read_table, read_text

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("shape", ["a.jpg,{}", "{};1;2\r\n", "{}.jpg\n", "{0}/1.jpg,{0}{0}{0}\n" * 20])
def test_short_accented_labels(shape, encoding):
    for label in ("é", "à", "ß", "Å", "œ", "€", "½", "thé", "Öl", "Größe", "d’or"):
        assert read_text(shape.format(label).encode(encoding), "list") == shape.format(label)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_only_accent_is_in_the_last_of_many_rows(encoding):
    assert read_table(("a.jpg,mug\n" * 50_000 + "b.jpg,thé\n").encode(encoding), "list")[50_001] == ["b.jpg", "thé"]


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
@pytest.mark.parametrize("above", [0, 60])
@pytest.mark.parametrize("label", ["'Gala'", "~a~", '5" nail', "a, b; c", "back\\", "\x1b[32mgreen"])
def test_a_label_keeps_its_punctuation(label, above, delimiter):
    rows, text = [["path", "label"], *[["p\\1.jpg", "mug"]] * above, ["p\\2.jpg", label]], io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(rows)
    assert list(read_table(text.getvalue().encode(), "list").values()) == rows


def test_a_single_column_stays_one():
    assert read_table(b"a.jpg\n" * 60 + b"b, c.jpg\n", "list")[61] == ["b, c.jpg"]


def test_a_file_with_every_cell_in_single_quotes():
    assert read_table(b"'path','label'\n'a.jpg','mug, red'\n'b.jpg','cup'\n", "list")[2] == ["a.jpg", "mug, red"]


def test_quotes_typed_by_hand():
    table = read_table(b'path,label\na.jpg,5" nail\nb.jpg, "mug, red"\nc.jpg,cup\n', "list")
    assert [row[1] for row in table.values()] == ["label", '5" nail', "mug, red", "cup"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b" \r\n\r\n", "empty"),
        (b'path,label\na.jpg,"Big" mug\nb.jpg,cup\n', "quotation marks of list, up to line 2"),
        (b'path,label\na.jpg,"mug\nb.jpg,cup\n', "quotation marks"),
        (b"PK\3\4\x14\0\0\0" + bytes(range(256)), "not text"),
        (b"path,label\na.jpg,x\0\n" + b"b.jpg,y\n" * 40, "not text"),
        ("a.jpg,café\nb.jpg,thé".encode()[:-1], "not text"),
    ],
)
def test_what_is_no_table_is_refused(content, message):
    with pytest.raises(InputError, match=message):
        read_table(content, "list")
