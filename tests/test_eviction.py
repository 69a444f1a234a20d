"""`run --evict`, and training again what was evicted."""

import shutil

import pandas as pd
import pytest
import torch
import toys

from heron_bench import Zoo
from heron_bench.zoo import trainer
from heron_bench.zoo.store import Store

HARD = toys.BENCHMARK["intensities"]["hard"]
LEARNER = """
class Learner:
    def learn(self, suspects, labels):
        return {"mean": sum(s.model.classifier.bias[0].item() for s in suspects)}

    def scan(self, suspect, learned):
        return suspect.model.classifier.bias[0] - learned["mean"] + len(suspect.references)
"""


def write_study(folder, replicates):
    (folder / "mine.py").write_text(LEARNER)
    return toys.write_benchmark(
        folder,
        replicates=replicates,
        intensities={
            "stop": HARD | {"stop_at_asr": 0.7},
            "sweep": HARD | {"poison_rate": [0.2, 0.3]},
        },
        calibration={"models": 4, "poison_rate": 0.3, "learning_rate": 5e-3, "epochs": 6},
        detectors=["distance", "meta", "mine.py:Learner"],
    )


@pytest.fixture
def saved(monkeypatch):
    """How many models were on disk at each save."""
    counts, put_weights = [], Store.put_weights

    def counting(self, model):
        counts.append(len(list(self.root.glob("models/*"))) + 1)
        return put_weights(self, model)

    monkeypatch.setattr(Store, "put_weights", counting)
    return counts


def table(folder):
    return pd.read_csv(folder / "leaderboard.csv").drop(columns="seconds")


def test_peak_disk_stays_level_and_the_tables_are_the_same(tmp_path, command, saved):
    peaks = []
    for replicates in 4, 2:
        saved.clear()
        path = write_study(tmp_path, replicates)
        command("run", path, "--local", "--evict", "--zoo", f"zoo{replicates}", "--out", "evicted")
        assert len(saved) == 5 + 5 * replicates
        assert not list(tmp_path.glob(f"zoo{replicates}/models/*"))
        peaks.append(max(saved))
    assert peaks[0] == peaks[1] <= 7
    command("run", path, "--local", "--zoo", "whole", "--out", "kept")
    pd.testing.assert_frame_equal(table(tmp_path / "evicted"), table(tmp_path / "kept"))
    saved.clear()
    command("run", "--local", "--evict", "--zoo", "zoo2", "--out", "evicted")
    assert saved == []


def test_a_study_goes_on_elsewhere_from_its_records(tmp_path, saved, monkeypatch):
    (tmp_path / "here").mkdir()
    path = write_study(tmp_path / "here", replicates=2)
    train = trainer.run_trial

    def interrupted(*arguments):
        if len(saved) > 10:
            raise KeyboardInterrupt
        train(*arguments)

    monkeypatch.setattr(trainer, "run_trial", interrupted)
    with pytest.raises(KeyboardInterrupt):
        Zoo(tmp_path / "here" / "zoo").run(path, local=True, evict=True)
    monkeypatch.setattr(trainer, "run_trial", train)
    shutil.copytree(tmp_path / "here", tmp_path / "there", ignore=shutil.ignore_patterns("models"))
    boards = [
        Zoo(tmp_path / place / "zoo").run(local=True, evict=True) for place in ("here", "there")
    ]
    pd.testing.assert_frame_equal(
        *(board.scans.drop(columns="seconds", errors="ignore") for board in boards)
    )
    assert len(boards[0].scans) == 3 * 14


def test_a_later_detector_gets_the_same_weights_again(built, saved, capsys):
    zoo = Zoo(built.root)
    before = zoo.score("distance", local=True).scans
    shutil.rmtree(built.root / "models")
    built.delete_victim(built.manifest().victims["victim"])
    zoo.score("always", local=True)
    assert "Warning" not in capsys.readouterr().err
    assert (len(saved), max(saved)) == (len(before) + 1, 5)
    assert zoo.leaderboard().scans.query("detector == 'distance'").score.tolist() == list(
        before.score
    )
    assert not list(built.root.glob("models/*"))


def test_weights_that_come_out_otherwise_are_reported(built, monkeypatch, capsys):
    zoo, save = Zoo(built.root), trainer.save_classifier
    model = zoo.score("distance", local=True).scans.model[0]
    checksum = built.checksum(model)

    def nudged(model, *arguments):
        with torch.no_grad():
            model.classifier.bias += 1e-3
        save(model, *arguments)

    monkeypatch.setattr(trainer, "save_classifier", nudged)
    built.evict(model)
    zoo.score("always", local=True)
    assert f"other weights than before, such as {model}" in " ".join(
        capsys.readouterr().err.split()
    )
    assert set(zoo.leaderboard().scans.detector) == {"always"}
    assert built.training_record(f"{model}-was-{checksum}").checksum == checksum


def test_models_that_wait_for_calibration_or_references_are_not_evicted(tmp_path, saved):
    zoo, path = Zoo(tmp_path / "zoo"), write_study(tmp_path, replicates=2)
    zoo.build(path, local=True, only="split=test")
    store = Store(tmp_path / "zoo")
    store.evict(zoo.models().query("split == 'reference'").id.item())
    saved.clear()
    zoo.run(local=True, evict=True)
    assert len(saved) == 4 + 1


def test_each_datasets_references_are_trained_again_only_once(tmp_path, saved):
    tickets = toys.BENCHMARK["datasets"][0]
    path = toys.write_benchmark(
        tmp_path, datasets=[tickets, tickets | {"name": "more"}], replicates=3, detectors=["always"]
    )
    zoo = Zoo(tmp_path / "zoo")
    zoo.run(path, local=True, evict=True)
    saved.clear()
    zoo.score(lambda suspect: len(suspect.references), local=True)
    assert len(saved) == (zoo.models().status == "ok").sum()


def test_a_pair_that_an_interruption_left_unmeasured_is_finished(built):
    row = Zoo(built.root).models().query("backdoored and status == 'ok'").iloc[0]
    (built.root / "answers" / f"{row.id}-{row.control}.json").unlink()
    assert row.id in set(Zoo(built.root).score("always", local=True).scans.model)
