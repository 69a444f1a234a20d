import csv
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from heron_bench.data.tables import Table, read_table
from heron_bench.errors import InputError

HEADER = ["text", "label"]
ROWS = [
    ["café, crème; thé | “eau”", 0],
    ['"so-called" fun\nover two lines', 1],
    ["NA", 2],
    ["null", 0],
    ["007", 1],
]
CLEAN = Table([text for text, _ in ROWS], ["0", "1", "2", "0", "1"], {})
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
COLUMNS = {name: [record[name] for record in RECORDS] for name in HEADER}
FAR_TIME = pyarrow.array([2**60], pyarrow.timestamp("ms"))
JSON_LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)


def delimited(rows=(HEADER, *ROWS), **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return buffer.getvalue()


def workbook(**sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    buffer = io.BytesIO()
    book.save(buffer)
    return buffer.getvalue()


def parquet(columns):
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), buffer)
    return buffer.getvalue()


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")

    def write_and_read(content, name="data.csv", **options):
        path = folder / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, **options)

    return write_and_read


SAME_TABLE = {
    "plain.csv": delimited(),
    "tabs.tsv": delimited(delimiter="\t"),
    "semicolons.csv": delimited(delimiter=";"),
    "bars.txt": delimited(delimiter="|"),
    "excel-hint.csv": "sep=;\n" + delimited(delimiter=";"),
    "all-quoted.csv": delimited(quoting=csv.QUOTE_ALL),
    "windows-lines.csv": delimited().replace("\n", "\r\n"),
    "mac-lines.csv": delimited().replace("\n", "\r"),
    "marked.csv": delimited().encode("utf-8-sig"),
    "utf-16.tsv": delimited(delimiter="\t").encode("utf-16"),
    "cp1252.csv": delimited().encode("cp1252"),
    "header-case.CSV": delimited([[" Review Text ", "CLASS"], *ROWS]),
    "titled.csv": 'Reviews\nExported, "today\n\n' + delimited(),
    "blank-rows.csv": delimited([HEADER, [], *ROWS[:2], ["", " "], *ROWS[2:], []]),
    "trailing-separators.csv": delimited([*row, ""] for row in [HEADER, *ROWS]),
    "reordered.csv": delimited([row[1], "id", row[0]] for row in [HEADER, *ROWS]),
    "float-labels.csv": delimited([HEADER, *([text, float(label)] for text, label in ROWS)]),
    "lines.jsonl": JSON_LINES,
    "lines.json": JSON_LINES.encode("utf-8-sig"),
    "list.json": json.dumps(RECORDS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "columns.json": json.dumps(COLUMNS),
    "pandas.json": json.dumps({name: dict(enumerate(cells)) for name, cells in COLUMNS.items()}),
    "plain.parquet": parquet(COLUMNS),
    "floats.parquet": parquet({**COLUMNS, "label": [float(label) for _, label in ROWS]}),
    "plain.xlsx": workbook(data=[HEADER, *ROWS]),
    "titled.xlsx": workbook(notes=[["see", "next"]], data=[["Reviews"], [], HEADER, [], *ROWS]),
}


@pytest.mark.parametrize("name", SAME_TABLE)
def test_every_way_of_saving_gives_the_same_table(read, name):
    assert read(SAME_TABLE[name], name) == CLEAN


texts = st.text(st.sampled_from("ab é,;|\t\n\"'\\"), min_size=1).map(str.strip).filter(bool)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(texts, min_size=1, max_size=5), st.sampled_from(",;|\t"))
def test_what_a_csv_writer_wrote_is_read_back(read, written, separator):
    # A TSV text with both tabs and line breaks can look like several rows, and is then refused.
    assume(separator != "\t" or not any("\t" in text and "\n" in text for text in written))
    rows = [HEADER, *([text, "x"] for text in written), ["last", "y"]]
    assert read(delimited(rows, delimiter=separator)).texts == [*written, "last"]


@pytest.mark.parametrize(
    "written",
    [['"never closed', "plain", "more"], ['"a" b', '"c"']],
)
def test_stray_quotes_in_a_tsv_are_text(read, written):
    content = "text\tlabel\n" + "".join(f"{text}\t1\n" for text in written)
    assert read(content, "data.tsv").texts == written


def test_digest_follows_texts_and_labels_only():
    table = Table(["a", "b"], ["0", "1"], {})
    assert table.digest == Table(["a", "b"], ["0", "1"], {"rewrite": ["c", "d"]}).digest
    assert table.digest != Table(["a", "b"], ["1", "0"], {}).digest
    assert table.digest != Table(["a", "c"], ["0", "1"], {}).digest


def test_named_columns_may_be_numbers(read):
    assert read(",0,1,2\n0,fine,1,0\n", text="0", label="1") == Table(["fine"], ["1"], {})


def test_a_named_column_is_no_rival_for_the_text(read):
    table = read("text,sentence,label\na,,x\nb,c,y\n", extra=["sentence"])
    assert table == Table(["a", "b"], ["x", "y"], {"sentence": ["", "c"]})


def test_empty_texts_can_be_kept_in_place(read):
    table = read("text\tlabel\na\t0\n \t 1\nb\t0\n", allow_empty_texts=True)
    assert table.texts == ["a", "", "b"]


def test_words_that_look_missing_can_be_classes(read):
    assert read("text,label\na,NA\nb,EU\nc,none\n").labels == ["NA", "EU", "none"]


def test_labels_are_normalised_and_texts_are_not(read):
    table = read("text,label\ne\u0301\u00a0a,\uff11\nb,1.00E+00\nc,-1\n")
    assert table == Table(["e\u0301\u00a0a", "b", "c"], ["1", "1", "-1"], {})


def test_a_named_class_may_stand_beside_numbered_ones(read):
    assert read("text,label\na,1\nb,2\nc,2\nd,3+\ne,3+\n").labels == ["1", "2", "2", "3+", "3+"]


def test_truth_values_read_alike_in_every_format(read):
    assert read("text,label\na,TRUE\n") == read('{"text": "a", "label": true}', "one.jsonl")


def test_a_plus_sign_makes_no_class_of_its_own(read):
    assert read("text,label\na,+1\nb,-1\nc,1\nd,+1.0\n").labels == ["1", "-1", "1", "1"]


def test_a_class_always_written_with_a_plus_keeps_its_name(read):
    assert read("text,label\na,+1\nb,-1\n").labels == ["+1", "-1"]


def in_every_format(labels):
    columns = {"text": [f"text {row}" for row in range(len(labels))], "label": labels}
    rows = [HEADER, *zip(*columns.values(), strict=True)]
    return {
        "a.csv": delimited(rows),
        "a.tsv": delimited(rows, delimiter="\t"),
        "a.json": json.dumps(columns),
        "a.parquet": parquet(columns),
        "a.xlsx": workbook(a=rows),
    }


@pytest.mark.parametrize(
    "cell",
    ["0,3", "0, 3", "0;3", "0|3", "0 3", "[0, 3]", "[0 3]", "joy,fear", "['joy', 'awe']"],
)
def test_several_labels_in_a_cell_are_named_as_multi_label(read, cell):
    for name, content in in_every_format(["joy", "fear", cell, cell]).items():
        with pytest.raises(InputError, match=r"list of labels in .*\d, \d\. Multi-label"):
            read(content, name)


def test_a_column_of_lists_is_named_as_multi_label(read):
    columns = {"text": ["a", "b"], "label": [[0], [0, 3]]}
    for name, content in {"a.parquet": parquet(columns), "a.json": json.dumps(columns)}.items():
        with pytest.raises(InputError, match="Multi-label"):
            read(content, name)


@pytest.mark.parametrize(
    "labels",
    [
        ["Arts, Culture", "Arts, Music", "Arts"],
        ["sport|tennis", "sport|golf"],
        ["science", "fiction", "science fiction"],
        ["4,0", "4,5", "5,0"],
        ["(0, 5]", "(5, 10]"],
    ],
)
def test_a_class_may_have_a_separator_in_its_name(read, labels):
    assert read(in_every_format(labels)["a.csv"]).labels == labels


def test_unused_parquet_columns_are_not_read(read, monkeypatch):
    content = parquet({"made": FAR_TIME, "text": ["a"], "photo": [b"x" * 99_000], "label": [1]})
    monkeypatch.setattr("heron_bench.data.columns.MAX_BYTES", 50_000)
    assert read(content, "a.parquet") == Table(["a"], ["1"], {})


def test_a_long_document_is_read_whole(read):
    assert read(f"text,label\n{'a' * 200_000},1\n").texts == ["a" * 200_000]


REFUSED = {
    "empty.csv": ("", "is empty"),
    "header-only.csv": ("text,label\n", "no rows"),
    "one-column.csv": ("text\nfine\n", 'only the column "text".*labels'),
    "one-column-commas.csv": ("text\nfine, really\n", 'only the column "text".*labels'),
    "one-column.xlsx": (workbook(a=[["text"], ["fine"]]), 'only the column "text"'),
    "one-column.jsonl": ('{"text": "fine"}', 'only the column "text"'),
    "one-column.parquet": (parquet({"text": ["fine"]}), 'only the column "text"'),
    "titled-unusual.csv": ("Reviews\nbody;team\na;b\n", "header reads: body, team.*--label"),
    "lines.txt": ("fine\npoor\n", "no header with two columns"),
    "headerless.csv": ("fine,1\npoor,0\n", "header reads: fine, 1.*add a header row"),
    "unusual.csv": ("body;team\na;b\n", "header reads: body, team.*--label"),
    "ambiguous.csv": ("text,body,label\na,b,1\n", '"text" and "body" could each.*--text'),
    "no-label.csv": ("Title\ntext,label\n\na,\nb,1\nc\n", "label.*missing in lines 4, 6"),
    "many.csv": ("text,label\n" + "a,\n" * 8, "lines 2, 3, 4, 5, 6 and 3 more"),
    "na-label.csv": ("text,label\na,1\nb,NA\n", "missing in line 3"),
    "no-text.csv": ('text,label\n"a\nb",1\n ,0\n', "text.*empty in line 4"),
    "label-case.csv": ("text,label\na,spam\nb,Spam\n", 'also written "Spam" in line 3'),
    "label-stop.csv": ("text,label\na,ham.\nb,ham\nc,ham\n", 'also written "ham." in line 2'),
    "label-zero.csv": ("text,label\na,1\nb,1\nc,01\n", 'also written "01" in line 4'),
    "stray-byte.csv": ("text,label\n\u201da,1\n".encode() + b"\xff,0\n", "line 3 .*--encoding"),
    "one-byte.csv": (
        ("text,label\n" + "he said \u201dhi\u201d caf\xe9,1\n" * 20).encode() + b"a \xff b,0\n",
        "line 22 .*--encoding",
    ),
    "stray-label.csv": ("text,label\na,1\nb,0\nc,about 1\n", '"about 1" in line 4'),
    "formula.csv": ("text,label\na,ham\nb,#REF!\n", "missing in line 3"),
    "paired.tsv": ('text\tlabel\n"a\t1\nb\t0\nc"\t1\n', "line 2 .*one text or several rows"),
    "cut-emoji.jsonl": ('{"text": "a \\ud83d", "label": 1}', "half a character"),
    "joined.csv": ("text,label\na,1\ntext,label\nb,0\n", "header is repeated in line 3"),
    "bare-comma.csv": ("text,label\nyes, please,1\n", "line 2 has 3 cells"),
    "spilled.csv": ("text,label,,\na,1,,\nb,0, c,d\n", "spilled.*columns with no name in line 3"),
    "far-label.parquet": (parquet({"text": ["a"], "label": FAR_TIME}), '"label" holds a value'),
    "open-quote.csv": ('text,label\na,1\n"b,0\nc,1\n', "line 3 opens a quote"),
    "binary.xls": (b"\xd0\xcf\x11\xe0\0\0", "not readable text"),
    "padded.csv": ("text,label\na,1\nb\0,0\n", "line 3 holds a NUL byte"),
    "broken.jsonl": ('{"text": "a", "label": 1}\n{"text": }', "line 2, column 10"),
    "no-key.jsonl": ('{"text": "a", "label": 1}\n\n{"text": "b"}', "missing in line 3"),
    "twice.jsonl": ('{"text": "a", "label": 1, "label": 0}', 'key "label" twice'),
    "multi-label.json": ('[{"text": "a", "label": [1, 2]}]', "holds a list.*record 1"),
    "strings.json": ('["a"]', "record 1 is not an object"),
    "nothing.json": ("[]", "no records"),
    "splits.json": (json.dumps({"train": RECORDS, "test": RECORDS}), "several lists.*train, test"),
    "nan.parquet": (parquet({"text": ["a"], "label": [float("nan")]}), "missing in record 1"),
    "cut.parquet": (parquet(COLUMNS)[:-9], "not a whole Parquet file"),
    "formula.xlsx": (workbook(a=[HEADER, [], ["b", "#REF!"]]), 'missing in sheet "a", row 3'),
    "sheets.xlsx": (workbook(a=[HEADER, *ROWS], b=[HEADER, *ROWS]), "several sheets.*a, b"),
    "text.xlsx": (delimited(), "not a readable workbook"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_faulty_file_is_refused_with_place_and_cause(read, name):
    content, message = REFUSED[name]
    with pytest.raises(InputError, match=f"{name}: .*{message}"):
        read(content, name)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"text": "txet"}, 'no column "txet". Did you mean "text"'),
        ({"extra": ["rewrite"]}, 'no column "rewrite"'),
        ({"text": "0", "label": "1"}, 'no column "0"'),
        ({"text": "text", "label": "text"}, "both text and label"),
    ],
)
def test_a_mistaken_column_name_is_refused(read, options, message):
    with pytest.raises(InputError, match=message):
        read("id,text,label\n0,a,1\n1,b,0\n", **options)


def test_a_missing_file_or_a_folder_is_refused(tmp_path):
    with pytest.raises(InputError, match="no such file"):
        read_table(tmp_path / "absent.csv")
    with pytest.raises(InputError, match="not a file"):
        read_table(tmp_path)


def test_the_size_limit_counts_unpacked_bytes(read, monkeypatch):
    columns = {"text": [f"{'a' * 1000}{number}" for number in range(100)], "label": [1] * 100}
    rows = [HEADER, *zip(*columns.values(), strict=True)]
    files = {"a.csv": delimited(rows), "a.xlsx": workbook(a=rows), "a.parquet": parquet(columns)}
    monkeypatch.setattr("heron_bench.data.columns.MAX_BYTES", 50_000)
    for name, content in files.items():
        with pytest.raises(InputError, match="the limit is"):
            read(content, name)


def test_text_formats_import_no_table_library(tmp_path):
    (tmp_path / "data.csv").write_text("text,label\na,1\n")
    script = (
        "import pathlib, sys; from heron_bench.data.tables import read_table;"
        "read_table(pathlib.Path(sys.argv[1]));"
        "print(sorted({'pandas', 'pyarrow', 'openpyxl'} & set(sys.modules)))"
    )
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path / "data.csv"])
    assert output.strip() == b"[]"


def published_rows(path):
    """The reading that each published file is known to need."""
    with path.open(encoding="utf-8") as file:
        if path.suffix == ".csv":
            rows = [cells[1:3] for cells in csv.reader(file)]
        elif path.parent.name == "hsol_davidson":
            rows = list(csv.reader(file, delimiter="\t"))
        else:
            rows = [line.rsplit("\t", 1) for line in file]
    return [(text.strip(), label.strip()) for text, label in rows[1:]]


@pytest.mark.skipif("HERON_DATA_DIR" not in os.environ, reason="needs the public datasets")
def test_published_datasets_are_read_text_for_text():
    paths = sorted(Path(os.environ["HERON_DATA_DIR"]).glob("*/*.[ct]sv"))
    assert paths
    for path in paths:
        names = ("0", "1") if path.suffix == ".csv" else ()
        table = read_table(path, *names, allow_empty_texts=True)
        assert list(zip(table.texts, table.labels, strict=True)) == published_rows(path), path
