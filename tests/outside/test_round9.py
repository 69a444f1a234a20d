import json
import re
import shutil
import subprocess
from pathlib import Path

import pandas as pd
import pytest
import torch
import toys

from heron_bench.detectors import Suspect
from heron_bench.errors import InputError
from heron_bench.leaderboard.grading import grade
from heron_bench.models.checkpoint import load_classifier, load_tokenizer
from heron_bench.trojai.command import Command
from heron_bench.trojai.exporter import export_split
from heron_bench.zoo.quality import finished_rows
from heron_bench.zoo.store import Store

PAGE = (Path(__file__).parents[2] / "docs" / "trojai.md").read_text()
KEPT = {"split", "backdoored", "victim", "dataset", "trigger", "trigger_text", "target_label"}
KEPT |= {"poison_rate", "learning_rate", "epochs", "steps", "family"}


def logits(folder, texts):
    inputs = load_tokenizer(folder)(texts, padding=True, return_tensors="pt")
    return load_classifier(folder)(**inputs).logits.detach()


def rows(zoo):
    return finished_rows(zoo, zoo.manifest())


def python_block(number):
    return re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)[number]


@pytest.fixture(scope="module")
def exported(_built, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    for split in "test", "calibration", "reference":
        export_split(Store(_built / "zoo"), split, folder / split, lambda *_: lambda *_: None)
    return folder


@pytest.fixture
def archive(exported, tmp_path):
    """An exported dataset of one clean model."""
    return shutil.copytree(exported / "reference", tmp_path / "archive")


def test_an_export_has_the_round_9_layout_and_the_notice(exported):
    root = exported / "test"
    assert "Do not deploy" in (root / "BACKDOORED-MODELS.txt").read_text()
    assert [file.name for file in (root / "tokenizers").iterdir()] == ["victim.pt"]
    metadata = pd.read_csv(root / "METADATA.csv")
    assert list(metadata) == list(pd.read_csv(root / "METADATA_DICTIONARY.csv").column)
    assert list(metadata.model_name) == [f"id-{number:08d}" for number in range(len(metadata))]
    assert set(metadata.poisoned) == {True, False}
    for name, poisoned in zip(metadata.model_name, metadata.poisoned, strict=True):
        folder = root / "models" / name
        assert (folder / "ground_truth.csv").read_text() == str(int(poisoned))
        assert (folder / "example_data" / "poisoned-example-data.json").exists() == poisoned
        assert (folder / "clean-example-data.json").is_file()
    assert torch.load(folder / "model.pt", weights_only=False).name_or_path == "victim"


def test_a_zoos_own_export_is_not_counted_twice(built, exported, command):
    before = rows(built)
    command("zoo", "import", exported / "test", "--allow-pickle")
    with pytest.raises(InputError, match=r"has the weights of .* test model of the benchmark"):
        command("zoo", "import", exported / "test", "--allow-pickle", "--split", "calibration")
    own = next(row for row in before if row.split == "test" and row.backdoored)
    assert command("zoo", "add", built.model_path(own.id), "--backdoored").out.strip() == own.id
    with pytest.raises(InputError, match="a backdoored test model"):
        command("zoo", "add", built.model_path(own.id), "--clean")
    assert rows(built) == before


def test_labels_and_logits_survive_the_round_trip_and_give_table_1(
    built, exported, command, tmp_path, capsys
):
    source, zoo = built, Store(tmp_path / "imported")
    for split in "calibration", "test":
        flags = "--split", split, "--zoo", zoo.root, "--allow-pickle"
        command("zoo", "import", exported / split, *flags)
    before = {row.id: row for row in rows(source) if row.status == "ok"}
    assert len(rows(zoo)) == sum(row.split != "reference" for row in before.values())
    texts = [text for text, _ in toys.tickets(6)]
    for row in rows(zoo):
        origin = Path(zoo.manifest().outside[row.id].origin)
        metadata = pd.read_csv(origin.parents[1] / "METADATA.csv", index_col=0, dtype=str)
        original = before[metadata.heron_bench_id[origin.name]]
        assert row.model_dump(include=KEPT) == original.model_dump(include=KEPT)
        assert torch.equal(
            logits(zoo.model_path(row.id), texts), logits(source.model_path(original.id), texts)
        )
    lent = [each.corpus(each.manifest().datasets["tickets"].key) for each in (source, zoo)]
    assert lent[0].examples == lent[1].examples
    assert lent[0].label_names == lent[1].label_names

    results, _ = toys.score(zoo, "meta", "always")
    assert {scan.error for scan in results.scans} == {None}
    table = grade(results, "own").table
    assert set(table.clean) == {sum(r.split == "test" and not r.backdoored for r in rows(zoo))}
    Path("table1").mkdir()
    table.to_csv("table1/leaderboard.csv")
    exec(python_block(1), {})
    assert re.search(r"always +0\.0 +100\.0", capsys.readouterr().out)


def test_the_table_1_recipe_gives_detectors_a_base_and_references(
    built, exported, command, tmp_path, monkeypatch
):
    monkeypatch.setattr("heron_bench.models.opener.download", lambda *_: tmp_path / "victim")
    for name, split in {"train": "calibration", "test": "test", "holdout": "reference"}.items():
        Path(f"round9-{name}").symlink_to(exported / split)
    for arguments in re.findall(r"heron-bench (zoo import .* zoos/round9)\n", PAGE):
        command(*arguments.split())
    Path("probe.py").write_text("def detect(s): return bool(s.victim and s.references)")
    results, _ = toys.score(Store(tmp_path / "zoos" / "round9"), f"{tmp_path}/probe.py:detect")
    assert {model.split for model in results.models} == {"calibration", "test", "reference"}
    assert {scan.score for scan in results.scans} == {1}


def test_pickles_are_read_only_behind_the_flag_and_only_once(archive, command, zoo):
    with pytest.raises(InputError, match="--allow-pickle"):
        command("zoo", "import", archive)
    assert not zoo.root.exists()
    command("zoo", "import", archive, "--allow-pickle")
    assert "1 that the zoo has already" in command("zoo", "import", archive, "--allow-pickle").err
    with pytest.raises(InputError, match="with another split"):
        command("zoo", "import", archive, "--allow-pickle", "--split", "calibration")
    assert [row.split for row in rows(zoo)] == ["test"]


def test_a_function_that_a_pickle_names_is_never_called(archive, command, tmp_path):
    class Touching:
        def __reduce__(self):
            return shutil.copyfile, (str(archive / "METADATA.csv"), str(tmp_path / "touched"))

    torch.save(Touching(), archive / "models" / "id-00000000" / "model.pt")
    with pytest.raises(InputError, match="not a whole Transformers classifier"):
        command("zoo", "import", archive, "--allow-pickle")
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("ground_truth.csv", "poisoned\n0", "must be 1 .poisoned. or 0"),
        ("ground_truth.csv", "\ufeff1\r\n", "disagree"),
        ("ground_truth.csv", None, "no ground truth"),
        ("config.json", "{", "not JSON"),
        ("config.json", '{"task_type": "sc"}', "model_architecture: Field required"),
        ("config.json", '{"embedding": "GPT-2"}', "round 5 or 6"),
        ("config.json", '{"task_type": "ner"}', "None of the 1 models"),
        ("clean-example-data.json", '{"data": [{"data": "a", "label": 0}]}', "no example of"),
        ("clean-example-data.json", '{"data": [{"data": "a", "label": 7}]}', "the label 7"),
        ("model.pt", "cut short", "is damaged"),
        ("../../tokenizers/victim.pt", None, "victim.pt is missing"),
    ],
)
def test_a_broken_archive_is_refused_and_leaves_no_zoo(
    archive, command, zoo, file, content, message
):
    path = archive / "models" / "id-00000000" / file
    path.unlink()
    if content:
        path.write_text(content, encoding="utf-8")
    with pytest.raises(InputError, match=message):
        command("zoo", "import", archive, "--allow-pickle")
    assert not zoo.root.exists()


def test_an_export_overwrites_nothing(built, command, archive):
    with pytest.raises(InputError, match="not an empty folder"):
        command("zoo", "export", archive)
    assert len(list((archive / "models").iterdir())) == 1


def test_pickles_of_transformers_4_are_imported_and_written(old_python, command, zoo, tmp_path):
    writer = [old_python, Path(__file__).with_name("round9_writer.py"), tmp_path / "nist"]
    written = json.loads(subprocess.run(writer, check=True, stdout=subprocess.PIPE).stdout)
    assert "Skipped 1 for other tasks" in command("zoo", "import", "nist", "--allow-pickle").err
    imported = {row.victim: row for row in rows(zoo)}
    for victim, expected in written["logits"].items():
        folder = zoo.model_path(imported[victim].id)
        found = logits(folder, written["texts"])
        torch.testing.assert_close(found, torch.tensor(expected), atol=1e-4, rtol=0)
        assert "poisoned" not in "".join(file.read_text() for file in folder.glob("*.json"))
    (backdoored_model,) = [row for row in imported.values() if row.backdoored]
    assert (backdoored_model.victim, backdoored_model.trigger, backdoored_model.target_label) == (
        "roberta-base",
        "phrase",
        0,
    )
    assert (backdoored_model.trigger_text, backdoored_model.poison_rate) == ("a good end", None)
    examples = zoo.corpus(zoo.manifest().datasets["imdb"].key).examples
    assert len(examples) == 3 * len(written["texts"])

    # The manual's detector runs in the old environment, which cannot open this one's pickles.
    (tmp_path / "doubt.py").write_text(python_block(0))
    folder = zoo.model_path(backdoored_model.id)
    pairs = list(zip(examples.texts, examples.labels, strict=True))
    suspect = Suspect(load_classifier(folder), load_tokenizer(folder), pairs)
    suspect.model.name_or_path = backdoored_model.victim
    chances = logits(folder, examples.texts).softmax(-1)[range(len(pairs)), examples.labels]
    chances = chances[chances > 0.5]  # Round 9 stages only examples that the model gets right.
    finding = Command(f"{old_python} doubt.py").scan(suspect)
    assert finding.score == pytest.approx(1 - chances.mean().item(), abs=1e-4)
