import pytest
from leaderboard import made_up

from heron_bench.errors import InputError
from heron_bench.leaderboard.records import MODELS, SCANS, STUDY, read_records, render_records

RESULTS = made_up.benchmark()
DIGEST = RESULTS.study.zoo_digest


def write(results, folder):
    for name, content in render_records(results).items():
        (folder / name).write_text(content, encoding="utf-8")


@pytest.mark.parametrize(
    "results",
    [
        RESULTS,
        made_up.with_models(RESULTS, lambda model: True, checksum="5f0c"),
        made_up.named("two\nlines\u2028\x85 中"),
    ],
)
def test_records_give_back_the_results(results, tmp_path):
    write(results, tmp_path)
    read = read_records(tmp_path)
    assert read.study == results.study
    assert set(read.models) == set(results.models)
    assert set(read.scans) == set(results.scans)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (STUDY, lambda text: text.replace(DIGEST, "another"), "different zoos"),
        (MODELS, lambda text: text.replace(DIGEST, "another"), "different zoos"),
        (SCANS, lambda text: text.replace(DIGEST, "another", 1), "line 1, is from zoo another"),
        (SCANS, lambda text: text.replace("identity of always", "old"), "a version of always"),
        (SCANS, lambda text: text.replace('"model":"', '"model":"x', 1), "does not list"),
        (SCANS, lambda text: text + text.splitlines()[0], "more than once"),
        (MODELS, lambda text: text * 2, "more than once"),
        (SCANS, lambda text: "\n".join(text.splitlines()[:-1]), "cut short"),
        (MODELS, lambda text: "", "cut short"),
        (SCANS, lambda text: text[:-20], "is damaged"),
        (STUDY, lambda text: text[:-20], "is damaged"),
        (SCANS, lambda text: text.replace('"format_version":1', '"format_version":2'), "Upgrade"),
    ],
)
def test_damaged_or_mixed_records_are_refused(name, damage, message, tmp_path):
    write(RESULTS, tmp_path)
    (tmp_path / name).write_text(damage((tmp_path / name).read_text()))
    with pytest.raises(InputError, match=message):
        read_records(tmp_path)


def test_a_folder_without_records_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"Cannot read .*study\.json"):
        read_records(tmp_path)
