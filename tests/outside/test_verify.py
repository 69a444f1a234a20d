import json
import shutil

import pytest
import toys

from heron_bench.errors import InputError
from heron_bench.zoo.quality import finished_rows
from heron_bench.zoo.store import CONTROL_ASRS, TRAINING_RECORDS


def first(zoo, split):
    rows = finished_rows(zoo, zoo.manifest())
    return next(row for row in rows if row.split == split and row.status == "ok")


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[-3] ^= 1
    file.write_bytes(content)


def test_metrics_are_rechecked_within_a_tolerance(built, command, tmp_path):
    rows = [row for row in finished_rows(built, built.manifest()) if row.control]
    changes = [
        (built.path(TRAINING_RECORDS, rows[0].id), "clean_accuracy", 0.01),
        (built.path(TRAINING_RECORDS, rows[1].id), "attack_success_rate", 0.2),
        (built.path(CONTROL_ASRS, f"{rows[2].id}-{rows[2].control}"), "control_success_rate", 0.2),
    ]
    for path, key, change in changes:
        record = json.loads(path.read_text())
        path.write_text(json.dumps(record | {key: abs(record[key] - change)}))
    (built.model_path(rows[0].id) / ".DS_Store").touch()
    assert "(checksums only)" in command("zoo", "verify", "--quick").out
    report = command("zoo", "verify", status=1).out
    assert [row.id in report for row in rows[:3]] == [False, True, True]
    assert report.count("Wrong metrics") == 2
    assert not (built.root / "damaged").exists()
    command("zoo", "verify", "--repair", status=1)
    toys.build(tmp_path / "toy.yaml", built)
    command("zoo", "verify")


def test_an_backdoored_model_that_was_never_tried_on_its_control_is_unfinished(
    built, command, tmp_path
):
    row = next(row for row in finished_rows(built, built.manifest()) if row.control)
    built.path(CONTROL_ASRS, f"{row.id}-{row.control}").unlink()
    assert "1 models are not finished" in command("zoo", "verify", "--quick", status=1).out
    toys.build(tmp_path / "toy.yaml", built)
    command("zoo", "verify", "--quick")


def files(zoo):
    paths = (path for path in zoo.root.rglob("*") if path.is_file() and path.suffix != ".log")
    return {path: path.read_bytes() for path in paths}


def test_verify_only_reads_and_a_repair_can_be_undone(built, command):
    toys.score(built, "distance")
    model = first(built, "reference").id
    flip_a_bit(built.model_path(model) / "model.safetensors")
    before = files(built)
    assert f"Damaged: models/{model}" in command("zoo", "verify", "--quick", status=1).out
    assert files(built) == before
    command("zoo", "verify", "--quick", "--repair", status=1)
    assert built.state(model) == "evicted"
    command("zoo", "verify", "--undo")
    assert files(built) == before
    with pytest.raises(InputError, match="no repair to undo"):
        command("zoo", "verify", "--undo")


@pytest.mark.parametrize("split", ["calibration", "reference", "test"])
def test_a_repaired_model_that_comes_out_the_same_keeps_its_scans(built, command, tmp_path, split):
    (tmp_path / "mine.py").write_text(toys.DETECTORS)
    names = [f"{tmp_path}/mine.py:{name}" for name in ("own", "borrowing", "Fitting", "Learning")]
    before, _ = toys.score(built, *names)
    flip_a_bit(built.model_path(first(built, split).id) / "model.safetensors")
    command("zoo", "verify", "--quick", "--repair", status=1)
    toys.build(tmp_path / "toy.yaml", built)
    command("zoo", "verify", "--quick")
    assert toys.score(built, *names) == (before, 0)


def test_moving_the_weights_away_loses_nothing(built, command, tmp_path):
    results, _ = toys.score(built, "distance")
    before = files(built)
    (built.root / "models").rename(tmp_path / "elsewhere")
    assert "Missing: models/" in command("zoo", "verify", "--repair", status=1).out
    assert toys.score(built, "distance") == (results, 0)
    (tmp_path / "elsewhere").rename(built.root / "models")
    command("zoo", "verify", "--quick")
    assert files(built) == before


def test_a_note_beside_a_model_is_no_damage_and_an_adapter_is(built, command):
    folder = built.model_path(first(built, "reference").id)
    (folder / "README.md").write_text("Our first reference.")
    command("zoo", "verify", "--quick")
    (folder / "adapter_config.json").write_text("{}")
    command("zoo", "verify", "--quick", status=1)


@pytest.mark.parametrize("pattern", ["victims/*/model.safetensors", "datasets/*.json"])
def test_a_damaged_victim_or_dataset_is_stored_again(built, command, tmp_path, pattern):
    (file,) = built.root.glob(pattern)
    whole = file.read_bytes()
    file.write_bytes(whole[:-9])
    assert (
        f"Damaged: {pattern.partition('/')[0]}"
        in command("zoo", "verify", "--repair", status=1).out
    )
    toys.build(tmp_path / "toy.yaml", built)
    assert file.read_bytes() == whole


@pytest.mark.parametrize("split", ["test", "reference"])
def test_scoring_a_damaged_checkpoint_points_to_verify_and_blames_no_detector(built, split):
    model = first(built, split).id
    flip_a_bit(built.model_path(model) / "model.safetensors")
    with pytest.raises(InputError, match=f"{model} is damaged.*heron-bench zoo verify"):
        toys.score(built, "always")
    assert not list(built.root.glob(f"scans/*/{model}*"))


def test_a_damaged_calibration_model_is_not_blamed_on_a_detector_that_learns(built, tmp_path):
    (tmp_path / "mine.py").write_text(
        toys.DETECTORS.replace('"labels": labels', '"n": own(suspects[0])')
    )
    for row in finished_rows(built, built.manifest()):
        if row.split == "calibration":
            flip_a_bit(built.model_path(row.id) / "model.safetensors")
    with pytest.raises(InputError, match="heron-bench zoo verify"):
        toys.score(built, f"{tmp_path}/mine.py:Learning")
    assert not list(built.root.glob("scans/*/*"))


@pytest.mark.parametrize("kind", ["victim", "dataset"])
def test_nothing_is_scanned_or_trained_on_damage_that_still_loads(built, tmp_path, kind):
    if kind == "victim":
        flip_a_bit(next(built.root.glob("victims/*/model.safetensors")))
    else:
        (file,) = built.root.glob("datasets/*.json")
        file.write_text(file.read_text().replace('"texts":["', '"texts":["x'))
    with pytest.raises(InputError, match=f"The {kind} .* is damaged"):
        toys.score(built, "always")
    lost = built.model_path(first(built, "test").id)
    shutil.rmtree(lost)
    with pytest.raises(InputError, match=f"The {kind} .* is damaged"):
        toys.build(tmp_path / "toy.yaml", built)
    assert not lost.exists()


def test_scan_borrows_no_damaged_reference(built, command):
    model = built.model_path(first(built, "test").id)
    toys.score(built, "always")
    flip_a_bit(built.model_path(first(built, "reference").id) / "model.safetensors")
    data = "--data", "tickets.csv", "--label", "team"
    with pytest.raises(InputError, match="heron-bench zoo verify"):
        command("scan", model, *data, "--zoo", built.root, "-d", "always")
