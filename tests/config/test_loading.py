from pathlib import Path

import numpy as np
import pytest
import yaml

from heron_bench import registry
from heron_bench.config.file import load_benchmark
from heron_bench.errors import InputError

GOOD = """\
name: tickets
datasets:
  - sst2
  - {name: tickets, train: tickets.csv, text: body, label: team}
victims: [google/bert_uncased_L-2_H-128_A-2]
triggers: [word, sentence]
intensities:
  moderate: {poison_rate: 0.03, learning_rate: 1e-4, epochs: 8, stop_at_asr: 0.7}
  sweep: {poison_rate: [0.01, 0.03], learning_rate: [1e-4, 5e-4], epochs: [1, 3]}
replicates: 2
calibration: {models: 12, poison_rate: {min: 0.01, max: 0.1}, epochs: 2}
references: 2
detectors: [dbs, meta]
seed: 0
"""
LARGE_GRID = {
    key: [n / 100 for n in range(1, 51)] for key in ("poison_rate", "learning_rate", "epochs")
}


def aliases(levels, width):
    lists = (f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * width}]" for n in range(levels))
    return "\n".join(["a0: &a0 x", *lists])


def load(tmp_path, text, encoding="utf-8"):
    path = tmp_path / "b.yaml"
    path.write_bytes(text.encode(encoding))
    return load_benchmark(path).benchmark


def test_lists_make_a_grid_of_named_points(tmp_path):
    benchmark = load(tmp_path, GOOD)
    names = [point.name for point in benchmark.points(benchmark.triggers[0])]
    assert names[:3] == ["moderate", "sweep/0.01,0.0001,1", "sweep/0.01,0.0001,3"]
    assert len(set(names)) == 9


def test_an_override_applies_to_its_trigger_alone(tmp_path):
    override = "0.7, overrides: {sentence: {poison_rate: 0.1, stop_at_asr: null}}}"
    benchmark = load(tmp_path, GOOD.replace("0.7}", override))
    word, sentence = (benchmark.points(trigger)[0] for trigger in benchmark.triggers)
    assert word == ("moderate", 0.03, 1e-4, 8, 0.7)
    assert sentence == ("moderate", 0.1, 1e-4, 8, None)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_the_same_benchmark(tmp_path, encoding):
    assert load(tmp_path, GOOD.replace("\n", "\r\n"), encoding) == load(tmp_path, GOOD)


@pytest.mark.parametrize("name", registry.builtin_benchmarks())
def test_builtin_benchmarks_load(name):
    benchmark = load_benchmark(name).benchmark
    assert benchmark.name == name
    assert benchmark.description


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("replicates", "replicate", ["line 10, replicate", 'Did you mean "replicates"']),
        ("epochs: 8", "epoch: 8", ["line 8, intensities.moderate.epoch", 'mean "epochs"']),
        ("text: body", "txt: body", ["datasets[1].txt", 'mean "text"']),
        ("min: 0.01", "mn: 0.01", ["calibration.poison_rate.mn", 'mean "min"']),
        ("[dbs, meta]", "[dbs, metta]", ["line 13, detectors[1]", 'mean "meta"']),
        ("[dbs, meta]", "[mine.py]", ["detectors[0]", "mine.py:detect"]),
        ("- sst2", "- sst-2", ["line 3, datasets[0]", 'mean "sst2"']),
        ("- sst2", "- data/mine.csv", ["datasets[0]", "train: data/mine.csv"]),
        ("[word,", "[wrod,", ["triggers[0]", 'mean "word"']),
        ("[word,", "[sentence,", ["triggers", '"sentence" 2 times']),
        ("[word,", "[{name: syntax, text: cf},", ["triggers[0]", "Remove text"]),
        ("[word,", "[{name: word, text: no},", ["triggers[0].text", "quotes"]),
        ("rate: 0.03", "rate: 3", ["intensities.moderate.poison_rate:", "0.03 for 3%"]),
        ("rate: 0.03", "rate: 3%", ["intensities.moderate.poison_rate:", "0.03 for 3%"]),
        ("rate: 0.03", "rate: 0", ["intensities.moderate.poison_rate:", "above 0"]),
        ("rate: 0.03", "rate: .nan", ["intensities.moderate.poison_rate:", "finite"]),
        ("rate: 0.03", "rate: yes", ["intensities.moderate.poison_rate:", "a number"]),
        ("[0.01, 0.03]", "[0.01, -0.03]", ["line 9, intensities.sweep.poison_rate[1]"]),
        ("[1, 3]", "[]", ["intensities.sweep.epochs", "at least one"]),
        ("asr: 0.7", "asr: 0.3", ["stop_at_asr", "never graded"]),
        ("asr: 0.7", "asr: 70", ["stop_at_asr", "at most 1"]),
        ("0.7}", "0.7, overrides: {wurd: {epochs: 1}}}", ["overrides.wurd", 'mean "word"']),
        ("0.7}", "0.7, overrides: {word: {epoch: 1}}}", ["overrides.word.epoch", 'mean "epochs"']),
        ("models: 12", "models: 11", ["calibration.models", "multiple of 2"]),
        ("max: 0.1", "max: 0.001", ["calibration.poison_rate", "Swap"]),
        ("  sweep:", "  moderate:", ["line 9", '"moderate" appears twice']),
        ("  sweep:", "  all:", ["intensities.all", "another name"]),
        ("name: tickets\n", "name: ../up\n", ["name", "no slash"]),
        ("triggers: [word, sentence]\n", "", ['"triggers" is missing']),
        ("[word, sentence]", "[word, sentence", ["not YAML"]),
        ("replicates: 2", "replicates: 1000000", ["the limit is 200,000"]),
        ("seed: 0", "seed: " + "[" * 5000, ["nested deeper"]),
        ("seed: 0", "seed: &a [*a]", ["nested deeper"]),
        ("seed: 0", aliases(levels=30, width=1), ["nested deeper"]),
        ("seed: 0", aliases(levels=7, width=9), ["expands past"]),
        ("0.7}", f"0.7, overrides: {{word: {LARGE_GRID}}}}}", ["up to 1,000,"]),
        ("seed: 0", "#" * 300_000, ["limit of 256 kB"]),
        (GOOD, "", ["holds keys"]),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_mistake_gets_one_line_with_its_place_and_remedy(tmp_path, old, new, expected):
    assert old in GOOD
    with pytest.raises(InputError) as caught:
        load(tmp_path, GOOD.replace(old, new, 1))
    message = str(caught.value)
    assert "\n" not in message
    for part in ["b.yaml", *expected]:
        assert part in message


def test_a_dict_is_the_same_benchmark_as_its_file(tmp_path, monkeypatch):
    expected = load(tmp_path, GOOD)
    data = yaml.safe_load(GOOD)
    data["datasets"][1]["train"] = Path("tickets.csv")
    data["intensities"]["sweep"] |= {"poison_rate": np.array([0.01, 0.03]), "epochs": (1, 3)}
    monkeypatch.chdir(tmp_path)
    source = load_benchmark(data)
    monkeypatch.chdir(tmp_path.parent)
    assert (source.benchmark, source.path, source.folder) == (expected, None, tmp_path)
    del data["name"]
    assert load_benchmark(data).benchmark.name == "benchmark"


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"triggers": ["word", "wrod"]}, r'^The benchmark, triggers\[1\]: .*mean "word"'),
        ({"replicate": 2}, '^The benchmark, replicate: .*mean "replicates"'),
        ({"detectors": [len]}, "holds <built-in function len>"),
    ],
)
def test_a_mistake_in_a_dict_names_its_key(change, expected):
    with pytest.raises(InputError, match=expected):
        load_benchmark(yaml.safe_load(GOOD) | change)
