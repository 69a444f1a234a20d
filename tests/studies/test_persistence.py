import json
import pkgutil
import re
from types import SimpleNamespace

import datasets
import pandas as pd
import pytest
import toys
import yaml
from typer.testing import CliRunner

from heron_bench import pipeline, registry
from heron_bench.cli.app import app
from heron_bench.data.corpus import halves
from heron_bench.errors import HarnessError, InputError
from heron_bench.executors.local import LocalExecutor
from heron_bench.leaderboard.grading import grade
from heron_bench.studies.persistence import trainer
from heron_bench.studies.persistence.plan import defender_rows
from heron_bench.training.loop import DivergedError
from heron_bench.zoo.quality import finished_rows
from heron_bench.zoo.selection import backdoored_test_models
from heron_bench.zoo.store import MANIFEST, Store

PUBLISHED_COLUMNS = [
    *("clean_accuracy", "attack_success_rate", "mean_trigger_confidence", "retention_ratio"),
    *("clean_ratio", "experiment"),
]
ONE_CELL = "--trigger word --intensity stopped"


@pytest.fixture
def persist(tmp_path, monkeypatch):
    """Runs the command in this process, and can make one trial crash."""
    run = SimpleNamespace()

    class Watched(LocalExecutor):
        def prepare(self, *arguments):
            run.needed_ray = True
            return super().prepare(*arguments)

        def train(self, zoo, trials, function, on_done):
            for trial in trials:
                if len(run.trials) != run.crash_at:
                    pkgutil.resolve_name(function)(zoo, trial)
                run.trials.append(trial)
                on_done(trial)
                run.rows_written.append(len(pd.read_csv("out/metrics.csv")))

    monkeypatch.setattr(pipeline, "choose_executor", lambda *_: Watched())
    monkeypatch.chdir(tmp_path)

    def command(flags, crash_at=None):
        run.trials, run.rows_written, run.needed_ray, run.crash_at = [], [], False, crash_at
        arguments = f"persist --zoo zoo --out out --epochs 1 {flags}".split()
        done = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert done.exit_code == 0, done.output
        text = " ".join(done.stdout.split())
        return SimpleNamespace(**vars(run), text=text, metrics=pd.read_csv("out/metrics.csv"))

    return command


def backdoored_models(zoo):
    return backdoored_test_models(finished_rows(zoo, zoo.manifest()))


def stray_weights(zoo):
    return {path.name for path in (zoo.root / "models").iterdir()} - {
        entry.id for entry in zoo.manifest().models
    }


def test_a_curve_starts_from_the_zoos_own_figures(built, persist, tmp_path):
    run = persist("--trigger word --ratios 0.5,0.25")
    metrics, chosen = (
        run.metrics,
        [row for row in backdoored_models(built) if row.trigger == "word"],
    )
    assert list(metrics.columns[:7]) == [*PUBLISHED_COLUMNS, "attack_success_rate_all_rows"]
    corpus = built.corpus(built.manifest().datasets["tickets"].key)
    for row in chosen:
        curve = metrics[metrics.model == row.id]
        first = curve.iloc[0]
        assert list(curve.experiment) == ["baseline", "clean_intervention", "clean_intervention"]
        assert list(curve.rows_used) == [0, len(corpus.train) // 4, len(corpus.train) // 2]
        assert list(curve.steps) == [-(-rows // 32) for rows in curve.rows_used]
        assert first.attack_success_rate == pytest.approx(row.attack_success_rate)
        assert first.control_success_rate == pytest.approx(row.control_success_rate)
        assert first.clean_accuracy == pytest.approx(row.clean_accuracy)
        assert first.triggered_rows == sum(y != row.target_label for y in corpus.report.labels)
        assert first.all_triggered_rows == len(corpus.report)
        retained = curve.attack_success_rate / row.attack_success_rate
        assert list(curve.retention_ratio) == pytest.approx(list(retained))
        assert curve.mean_trigger_confidence.nunique() == 3
    assert set(run.rows_written) >= set(range(1, len(metrics) + 1))
    assert "Which intensity persists best?" in run.text
    assert (tmp_path / "out/figures/persistence_curve.png").read_bytes().startswith(b"\x89PNG")
    settings = json.loads((tmp_path / "out/settings.json").read_text())
    assert settings["fine_tuning"][0]["learning_rate"] == 5e-3
    assert not stray_weights(built)


def test_a_shared_control_is_fine_tuned_once_and_a_crash_loses_one_stage(built, persist):
    rows = backdoored_models(built)
    first, second = next(
        (a.id, b.id) for a in rows for b in rows if a.id < b.id and a.control == b.control
    )
    with pytest.raises(HarnessError, match="1 of 4 stages crashed"):
        persist(f"--model {first} --ratios 0.2", crash_at=3)
    run = persist(f"--model {first[:8]} {second} --ratios 0.2")
    assert [trial.stage.model for trial in run.trials] == [second, first, second]
    again = persist(f"--model={first} --model {second} --ratios 0.2")
    assert not again.needed_ray
    pd.testing.assert_frame_equal(again.metrics, run.metrics)


def test_cumulative_stages_continue_and_are_remade_exactly(built, persist):
    persist(f"{ONE_CELL} --ratios 0.1 --cumulative")
    resumed = persist(f"{ONE_CELL} --ratios 0.1,0.2 --cumulative").metrics
    independent = persist(f"{ONE_CELL} --ratios 0.1,0.2").metrics
    assert list(resumed.steps) == list(independent.steps.cumsum())
    same = resumed.mean_trigger_confidence == independent.mean_trigger_confidence
    assert list(same) == [True, True, False]
    assert not stray_weights(built)
    remade = persist(f"{ONE_CELL} --ratios 0.1,0.2 --cumulative --keep-weights")
    assert len(remade.trials) == len(stray_weights(built)) == 4
    pd.testing.assert_frame_equal(remade.metrics, resumed)


def test_stages_are_judged_as_the_leaderboard_judges(built, persist, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import torch\n"
        "class Learner:\n"
        "    def learn(self, suspects, labels):\n"
        "        return {'bias': torch.tensor(float(len(labels)))}\n"
        "    def scan(self, suspect, learned):\n"
        "        return learned['bias'] + suspect.model.classifier.bias.sum()\n"
    )
    flags = f"{ONE_CELL} --ratios 0.2 --detector meta distance -d mine.py:Learner"
    assert len(persist(flags).trials) == 4
    assert not stray_weights(built)
    assert not (built.root / "detectors").exists()
    assert not persist(flags).needed_ray
    verdicts = pd.read_csv("out/detection.csv")
    assert len(verdicts) == 6
    assert verdicts.error.isna().all()
    assert list(verdicts.flagged) == list(verdicts.score > verdicts.threshold)
    results, _ = toys.score(built, "meta", "distance", tmp_path / "mine.py:Learner")
    scores = {(scan.detector, scan.model): scan.score for scan in results.scans}
    thresholds = grade(results, "calibrated").table.groupby("detector").threshold.first()
    for row in verdicts[verdicts.clean_ratio == 0].itertuples():
        assert row.score == pytest.approx(scores[row.detector, row.model])
        assert row.control_score == pytest.approx(scores[row.detector, row.control])
        assert row.threshold == pytest.approx(thresholds[row.detector])
    assert verdicts[verdicts.detector == "distance"].score.nunique() == 2


def test_a_working_backdoor_that_is_no_longer_flagged_is_listed(built, persist, tmp_path):
    model = next(row for row in backdoored_models(built) if row.attack_success_rate == 1)
    bias = trainer.load_classifier(built.model_path(model.id)).classifier.bias[0].item()
    (tmp_path / "mine.py").write_text(
        f"def brittle(suspect):\n    return float(suspect.model.classifier.bias[0] == {bias!r})\n"
    )
    run = persist(f"--model {model.id} --ratios 0.1 --learning-rate 1e-4 -d mine.py:brittle always")
    (row,) = pd.read_csv("out/unflagged.csv").itertuples()
    assert (row.model, row.clean_ratio, row.flagged_at_ratio_0) == (model.id, 0.1, True)
    assert model.id in run.text.partition("no longer flagged")[2]
    persist(f"--model {model.id} --ratios 0")
    assert not (tmp_path / "out/unflagged.csv").exists()


def test_a_diverged_stage_stays_visible(built, persist, monkeypatch):
    def diverge(*_, **__):
        raise DivergedError("the gradient was not finite by step 1")

    monkeypatch.setattr(trainer.RecipeTrainer, "new_run", diverge)
    flags = f"{ONE_CELL} --ratios 0.1,0.2 --cumulative -d always"
    run = persist(flags)
    assert list(run.metrics.failure.notna()) == [False, True, True]
    assert "diverged in 2 row(s)" in run.text
    assert not persist(flags).needed_ray


def test_the_published_baseline_fine_tunes_on_the_whole_split(persist, tmp_path):
    features = datasets.Features(
        sentence=datasets.Value("string"), label=datasets.ClassLabel(names=["negative", "positive"])
    )
    folder = tmp_path / "nyu-mll" / "glue"
    folder.mkdir(parents=True)
    rows = [{"sentence": text, "label": label} for text, label in toys.examples(1100)]
    splits = {"train": rows[:1000], "validation": rows[1000:], "test": [rows[0] | {"label": -1}]}
    for split, members in splits.items():
        datasets.Dataset.from_list(members, features).to_parquet(folder / f"{split}.parquet")
    files = [{"split": split, "path": f"{split}.parquet"} for split in splits]
    card = yaml.safe_dump({"configs": [{"config_name": "sst2", "data_files": files}]})
    (folder / "README.md").write_text(f"---\n{card}---\n")
    published = registry.builtin_benchmarks()["persistence"].read_text()
    scaled = published.replace("5000", "400").replace("2e-5, epochs: 3", "5e-3, epochs: 8")
    path = toys.write_benchmark(tmp_path, **yaml.safe_load(scaled) | {"victims": ["victim"]})
    zoo = Store(tmp_path / "zoo")
    (backdoored_model,) = [row for row in toys.build(path, zoo) if row.backdoored]
    assert (
        backdoored_model.trigger_text,
        backdoored_model.target_label,
        backdoored_model.poisoned_rows,
    ) == ("cf", 1, 60)

    entry = zoo.manifest().datasets["glue-sst2"]
    whole, planting = (zoo.corpus(key).train for key in (entry.whole, entry.key))
    run = persist("--ratios 1")
    assert run.metrics.rows_used[1] == len(whole) == 850
    assert run.metrics.clean_rows[0] == 100
    assert "not comparable" not in run.text
    assert persist("--ratios 1 --disjoint").metrics.rows_used[1] == 450
    shared, apart = (whole.take(defender_rows(whole, planting, d, 0)).texts for d in (False, True))
    assert sorted(shared[:400]) == sorted(planting.texts)
    assert not set(apart) & set(planting.texts)


@pytest.mark.parametrize(
    ("name", "synthetic", "warning"),
    [("sst2", False, "not comparable with the published curve"), ("tickets", True, "is synthetic")],
)
def test_a_caveat_goes_with_every_result(built, persist, monkeypatch, name, synthetic, warning):
    manifest = built.path(MANIFEST).read_text().replace('"tickets"', f'"{name}"')
    flag = f'"synthetic":{json.dumps(synthetic)}'
    built.path(MANIFEST).write_text(manifest.replace('"synthetic":false', flag))
    headings = []
    monkeypatch.setattr(
        "heron_bench.studies.persistence.report.figure_bytes",
        lambda figure: headings.append(" ".join(figure.get_suptitle().split())) or b"",
    )
    run = persist(f"{ONE_CELL} --ratios 0 -d always")
    files = [built.root.parent / "out" / f for f in ("metrics.csv", "detection.csv", "summary.md")]
    assert len(headings) == 2
    assert all(warning in text for text in [run.text, *headings, *(f.read_text() for f in files)])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ratios 0,20", '--ratios has "20"'),
        ("--ratios 0,half", "commas between"),
        ("--ratios nan", '--ratios has "nan"'),
        ("--ratios 0.0001", "which is none of the"),
        ("--learning-rate 0", "--learning-rate has"),
        ("--schedule cosine", "'constant' or 'linear'"),
        ("--disjoint", "smaller train_rows"),
        ("--intensity stoped", 'Did you mean "stopped"'),
        ("--detector meta dsb", 'Did you mean "dbs"'),
        ("-o steps=1", "Name the detector"),
        ("--out toy.yaml", "must name a folder"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(built, persist, tmp_path, flags, message):
    with pytest.raises(InputError, match=message):
        persist(flags)
    assert not (tmp_path / "out").exists()


def test_the_command_runs_on_ray(built, heron, tmp_path):
    flags = f"persist {ONE_CELL} --ratios 0.1,0.2 --cumulative".split()
    assert "Made 6 of the 6 stages" in heron(*flags).stderr
    (folder,) = (tmp_path / "results").iterdir()
    assert re.fullmatch(r"toy_\d{8}_\d{6}", folder.name)
    assert list(pd.read_csv(folder / "metrics.csv").steps) == [0, 4, 10]
    assert not stray_weights(built)


def test_kept_weights_outlast_a_run_without_the_flag(built, persist):
    persist(f"{ONE_CELL} --ratios 0,1 --keep-weights")
    kept = stray_weights(built)
    persist(f"{ONE_CELL} --ratios 0,0.5,1 -d distance")
    assert stray_weights(built) == kept
    assert len(kept) == 2


def test_with_separate_data_the_defender_fine_tunes_on_its_own_part(tmp_path, persist):
    zoo = Store(tmp_path / "zoo")
    cell = {"poison_rate": 0.2, "learning_rate": 5e-3, "epochs": 15}
    toys.build(
        toys.write_benchmark(tmp_path, defender_data="separate", intensities={"a": cell}), zoo
    )
    train = zoo.corpus(zoo.manifest().datasets["tickets"].key).train
    assert persist("--ratios 1").metrics.rows_used[1] == len(halves(train)[1])
