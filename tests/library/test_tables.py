"""Bytes to cells: a label comes back as it was typed, or the file is refused."""

import csv
import io

import pytest

from fsl_fast._utils.errors import InputError
from fsl_fast.io.class_names import read_class_names
from fsl_fast.io.metadata import read_metadata
from fsl_fast.io.tables import read_table, read_text
from fsl_fast.training.arguments import read_config_file

LABELS = {
    "cp1252": ["thé", "Größe", "crème", "niño", "d’or", "blåbær", "é", "€"],
    "cp1250": ["żółw", "łódź", "gęś", "jabłko", "koń", "mąka", "kočka", "řeka"],
    "cp1254": ["kuş", "ağaç", "çiçek", "ışık", "İnek", "dağ", "kırık", "balık"],
    "cp1251": ["кошка", "собака", "птица", "рыба", "трещина", "ёж", "да", "стол"],
    "gbk": ["狗", "鸟", "苹果", "划痕", "裂纹", "合格", "A类", "杯子"],
    "cp932": ["猫", "犬", "ねこ", "りんご", "キズ", "良品", "不良品", "コップ"],
    "cp949": ["고양이", "개", "새", "사과", "정상", "불량", "컵", "자동차"],
}
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def as_table(labels):
    return "path,label\r\n" + "".join(f"photos/{number}.jpg,{label}\r\n" for number, label in enumerate(labels))


@pytest.mark.parametrize(
    ("mark", "encoding"),
    [("", "utf-8"), *(("\ufeff", name) for name in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"))],
)
@pytest.mark.parametrize("shape", ["a.jpg,{}", "{};1;2\r\n", "{}.jpg\n", "{0}/1.jpg,{0}{0}{0}\n" * 20])
def test_unicode_needs_no_encoding(shape, mark, encoding):
    for labels in [["à", "ß", "Å", "œ", "½", "Öl", "一"], *LABELS.values()]:
        for text in map(shape.format, labels):
            assert read_text((mark + text).encode(encoding), "list") == text


@pytest.mark.parametrize("encoding", LABELS)
def test_any_other_encoding_is_refused_until_it_is_given(encoding):
    labels = LABELS[encoding]
    for column in [*([label, "mug"] for label in labels), labels[:2], labels * 20]:
        content = as_table(column).encode(encoding)
        with pytest.raises(InputError, match=r"list is not in utf-8\. Save it as UTF-8 .* give its --encoding"):
            read_table(content, "list", has_flag=True)
        assert [row[1] for row in read_table(content, "list", encoding).values()] == ["label", *column]


@pytest.mark.parametrize("encoding", ["cp1250", "cp1254", "cp1251", "cp932", "cp949"])
def test_a_refusal_suggests_an_encoding_and_shows_what_it_gives(encoding):
    with pytest.raises(InputError, match=f"likely {encoding}, if this reads right: {LABELS[encoding][0]} "):
        read_text(as_table(LABELS[encoding]).encode(encoding), "list")


def test_utf_16_without_its_mark_needs_its_encoding():
    for text in map(as_table, (["mug"], ["thé"], ["żółw"])):
        with pytest.raises(InputError, match=r"not text in utf-8.*--encoding"):
            read_text(text.encode("utf-16-le"), "list", has_flag=True)
        assert read_text(text.encode("utf-16-le"), "list", "utf-16-le") == text


def test_an_encoding_meant_for_another_file_never_garbles_in_silence():
    text = as_table(["żółw"])
    for marked in ("utf-8-sig", "utf-16"):
        assert read_text(text.encode(marked), "list", "cp1250") == text
    assert read_text(text.encode(), "list", "UTF8") == text
    with pytest.warns(UserWarning, match="list is read as cp1250, but it may be UTF-8"):
        read_text(text.encode(), "list", "cp1250")
    with pytest.warns(UserWarning, match="may be UTF-8"):  # in which these two bytes are è
        assert read_text("猫".encode("gbk"), "list", "gbk") == "猫"


def test_the_only_accent_is_in_the_last_of_many_rows():
    text = "a.jpg,mug\n" * 50_000 + "b.jpg,thé\n"
    assert read_table(text.encode(), "list")[50_001] == ["b.jpg", "thé"]
    assert read_table(text.encode("cp1252"), "list", "cp1252")[50_001] == ["b.jpg", "thé"]
    with pytest.raises(InputError, match="not in utf-8"):
        read_table(text.encode("cp1252"), "list")


@pytest.mark.parametrize(
    ("file", "text", "read", "has_flag"),
    [
        ("names.txt", "żółw\nkoń\n", read_class_names, True),
        ("names.csv", "name\nżółw\n", read_class_names, True),
        ("vectors.csv", "żółw,1,2\n", read_metadata, False),
        ("run.toml", 'data = "żółw"\n', lambda path: read_config_file(path, ["data"]), False),
    ],
)
def test_a_refusal_names_the_flag_only_where_it_applies(file, text, read, has_flag, tmp_path):
    (tmp_path / file).write_bytes(text.encode("cp1250"))
    with pytest.raises(InputError, match="Save it as UTF-8") as refusal:
        read(tmp_path / file)
    assert ("--encoding" in str(refusal.value)) == has_flag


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
        ("a.jpg,café\nb.jpg,thé".encode()[:-1], "not in utf-8"),
        ("a.jpg,café\nb.jpg,thé".encode("utf-16")[:-1], "starts as utf-16, but is cut short"),
    ],
)
def test_what_is_no_table_is_refused(content, message):
    with pytest.raises(InputError, match=message):
        read_table(content, "list")
