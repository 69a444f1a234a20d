import json

import pytest
import toys

from heron_bench.config.schema import DatasetSpec
from heron_bench.data.loader import load_corpus
from heron_bench.data.tables import Table, read_table
from heron_bench.errors import InputError

RUSSIAN = ["Отличный фильм", "Скучный сюжет"]
CHINESE = ["这部电影很好", "很无聊"]
FRENCH = ["Très bien un café génial", "“mauvais”"]
ENGLISH = [text for text, _ in toys.tickets(3000)]


def content(texts):
    return "text,label\n" + "".join(f"{text},{row % 2}\n" for row, text in enumerate(texts))


def read(tmp_path, raw, **options):
    (tmp_path / "data.csv").write_bytes(raw)
    return read_table(tmp_path / "data.csv", **options)


UNREADABLE = {
    "cp1251": (content(RUSSIAN).encode("cp1251"), 2),
    "gbk": (content(CHINESE).encode("gbk"), 2),
    "old Mac lines": (content(CHINESE).replace("\n", "\r").encode("gbk"), 2),
    "stray byte": (content(FRENCH[:1] * 3).encode() + b"caf\xe9,1\n", 5),
    "stray byte after a mark": (content(FRENCH[:1] * 3).encode("utf-8-sig") + b"\xe9,1\n", 5),
    "stray byte after Chinese": (content(CHINESE).encode() + b"caf\xe9,1\n", 4),
    **{
        f"{strays} stray in much ASCII with {word}": (
            content([*ENGLISH[:70], word, *ENGLISH[70:]]).encode() + b"caf\xe9,1\n" * strays,
            3003,
        )
        for word, strays in [("café", 1), ("Łukasz", 1), ("好", 1), ("café", 9), ("“so”", 9)]
    },
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_undecodable_text_is_refused_with_its_line_and_the_option(tmp_path, name):
    raw, line = UNREADABLE[name]
    with pytest.raises(InputError, match=f"line {line} is not valid UTF-8.*--encoding"):
        read(tmp_path, raw)


@pytest.mark.parametrize(
    ("texts", "written", "named"),
    [
        (RUSSIAN, "cp1251", "Windows-1251"),
        (CHINESE, "gbk", "GBK"),
        (CHINESE, "utf-16-le", "utf-16-le"),
        (CHINESE, "utf-32", "utf-32"),
        (FRENCH, "utf-8-sig", "utf-8"),
        (FRENCH, "cp1252", "cp1252"),
    ],
)
def test_a_named_encoding_is_used_with_no_warning(tmp_path, caplog, texts, written, named):
    assert read(tmp_path, content(texts).encode(written), encoding=named).texts == texts
    assert not caplog.records


def test_a_named_encoding_is_never_replaced_by_another(tmp_path):
    with pytest.raises(InputError, match="line 2 is not valid utf-8"):
        read(tmp_path, content(FRENCH).encode("cp1252"), encoding="utf-8")


@pytest.mark.parametrize("name", ["klingon", "base64", ""])
def test_an_unknown_encoding_is_refused(tmp_path, name):
    with pytest.raises(InputError, match=f'no text encoding "{name}"'):
        read(tmp_path, content(FRENCH).encode(), encoding=name)


def test_valid_utf_8_is_read_as_it_is_however_odd(tmp_path):
    texts = ["a\u200b\u200bb p\u0430yp\u0430l", "caf\xc3\xa9 \x1b\x07"]
    assert read(tmp_path, content(texts).encode()).texts == texts


def test_the_command_says_that_it_took_a_file_for_windows_1252(heron, tmp_path):
    (tmp_path / "data.csv").write_text(content(FRENCH), "cp1252")
    result = heron("data", "check", "data.csv", "--json")
    assert json.loads(result.stdout)["digest"] == Table(FRENCH, ["0", "1"], {}).digest
    assert "data.csv was read as Windows-1252, since line 2" in result.stderr


def test_windows_1252_is_read_though_a_few_of_its_bytes_are_valid_utf_8(tmp_path):
    texts = [*ENGLISH, *FRENCH, "“CAFÉ”", "ein „Spaß“"]
    assert read(tmp_path, content(texts).encode("cp1252")).texts == texts


def test_the_command_takes_an_encoding(heron, tmp_path):
    (tmp_path / "data.csv").write_text(content(RUSSIAN), "cp1251")
    result = heron("data", "check", "data.csv", "--json", "--encoding", "cp1251")
    assert json.loads(result.stdout)["digest"] == Table(RUSSIAN, ["0", "1"], {}).digest


def test_a_datasets_encoding_covers_its_rewrites(tmp_path):
    texts = [f"{RUSSIAN[0]} {text}" for text, _ in toys.tickets(200)]
    (tmp_path / "own.csv").write_text(content(texts), "cp1251")
    (tmp_path / "alt.csv").write_text(content(text[::-1] for text in texts), "cp1251")
    rewrites = {"style": {"train": "alt.csv"}}
    spec = DatasetSpec(name="own", train="own.csv", encoding="cp1251", rewrites=rewrites)
    report = load_corpus(spec, None, ["style"], tmp_path).report
    assert set(report.texts) < set(texts)
    assert report.rewrites["style"] == [text[::-1] for text in report.texts]


def test_an_encoding_with_no_file_to_apply_to_is_refused():
    with pytest.raises(ValueError, match="encoding applies to files"):
        DatasetSpec(name="d", hub="owner/d", encoding="gbk")
