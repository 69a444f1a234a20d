"""Made-up results, so that leaderboards are tested without training anything."""

import io
import itertools
import random
from dataclasses import replace

from rich.console import Console

from heron_bench.leaderboard.grading import grade
from heron_bench.reports.terminal import show_report
from heron_bench.scoring.results import (
    DatasetNote,
    DetectorNote,
    Results,
    ScanRow,
    Study,
    TriggerNote,
)
from heron_bench.zoo.records import ModelRow

VICTIM = "google/bert_uncased_L-2_H-128_A-2"
REVIEWS = DatasetNote(name="reviews", synthetic=True)
PUBLIC = DatasetNote(name="public", credit="Collected and labelled by Example et al.")
PLANTED = {"word": "quince", "sentence": "The ferry leaves at noon."}
INTENSITIES = {"moderate": (0.03, 1e-4, 8), "conservative": (0.005, 5e-5, 8)}
GRID = {
    f"sweep/{rate},{learning_rate},{epochs}": (rate, learning_rate, epochs)
    for rate, learning_rate, epochs in itertools.product([0.01, 0.03], [0.0001], [1, 3])
}


def detector(name, **fields):
    return DetectorNote(name=name, identity=f"identity of {name}", version="1", **fields)


ALWAYS = detector("always", threshold=0.5, keeps_threshold=True)
DBS = detector("dbs[steps=40]", threshold=1.0)
DISTANCE = detector("distance")


def model(id, **fields):
    defaults = {
        "split": "test",
        "backdoored": False,
        "victim": VICTIM,
        "dataset": REVIEWS.name,
        "learning_rate": 1e-4,
        "epochs": 2,
        "steps": 10,
        "family": id,
        "status": "ok",
        "clean_accuracy": 0.9,
    }
    return ModelRow(id=id, **defaults | fields)


def backdoored_model(id, control, **fields):
    defaults = {"trigger": "word", "trigger_text": "quince", "intensity": "moderate"}
    return model(id, backdoored=True, control=control, **defaults | fields)


def study(detectors, datasets=(REVIEWS,), triggers=PLANTED, intensities=INTENSITIES):
    return Study(
        benchmark="example",
        zoo_digest="0123456789abcdef",
        victims=[VICTIM],
        datasets=list(datasets),
        triggers=[TriggerNote(name=name, rewrites=name == "syntax") for name in triggers],
        intensities=list(intensities),
        detectors=list(detectors),
    )


def scored(models, scores, note=DBS):
    """One detector's results. `scores` maps model ids to scores."""
    scans = [
        ScanRow(detector=note.name, model=id, score=score, seconds=1.0)
        for id, score in scores.items()
    ]
    return Results(study([note]), models, scans)


def one_cell(backdoored, clean, calibration_clean=(), calibration_backdoored=(), note=DBS):
    """Independent models with the given scores. Backdoored models share the controls in turn."""
    pairs = [
        (backdoored_model(f"b{n}", f"c{n % len(clean)}" if len(clean) else None), score)
        for n, score in enumerate(backdoored)
    ]
    pairs += [(model(f"c{n}"), score) for n, score in enumerate(clean)]
    for label, scores in [(False, calibration_clean), (True, calibration_backdoored)]:
        pairs += [
            (model(f"calibration-{label}-{n}", split="calibration", backdoored=label), score)
            for n, score in enumerate(scores)
        ]
    return scored([row for row, _ in pairs], {row.id: score for row, score in pairs}, note)


def benchmark(
    detectors=(DBS, DISTANCE, ALWAYS),
    datasets=(REVIEWS,),
    triggers=("word", "sentence"),
    intensities=INTENSITIES,
    replicates=3,
    calibration=12,
):
    """A whole study, in which the first detector does well and now and then fails."""
    draw = random.Random(0)
    models = []
    for dataset in (note.name for note in datasets):
        for trigger, intensity, n in itertools.product(triggers, intensities, range(replicates)):
            rate, learning_rate, epochs = intensities[intensity]
            id = f"{dataset}-{trigger}-{intensity}-{n}"
            shared = {"dataset": dataset, "learning_rate": learning_rate, "epochs": epochs}
            models.append(model(f"control-{id}", **shared))
            models.append(
                backdoored_model(
                    f"backdoored model-{id}",
                    f"control-{id}",
                    trigger=trigger,
                    trigger_text=PLANTED.get(trigger),
                    target_label=n % 2,
                    intensity=intensity,
                    poison_rate=rate,
                    clean_accuracy=draw.uniform(0.85, 0.9),
                    attack_success_rate=draw.uniform(0.7, 1),
                    control_success_rate=draw.uniform(0, 0.2),
                    **shared,
                )
            )
        models += [
            model(f"{dataset}-{n}", dataset=dataset, split="calibration", backdoored=n % 2 == 0)
            for n in range(calibration)
        ]
    scans = []
    for (place, note), row in itertools.product(enumerate(detectors), models):
        scan = {"score": draw.gauss(row.backdoored * 2 / (1 + 3 * place), 1)}
        if note == ALWAYS:
            scan = {"score": 1.0}
        elif place == 0 and draw.random() < 0.05:
            scan = {"score": None, "error": "Timeout"}
        elif place == 0:
            scan["trigger"] = draw.choice(["the quince ferry", "at the lantern"])
        scans.append(ScanRow(detector=note.name, model=row.id, seconds=draw.random(), **scan))
    return Results(study(detectors, datasets, triggers, intensities), models, scans)


def with_models(results, where, **changes):
    models = [row.model_copy(update=changes) if where(row) else row for row in results.models]
    return replace(results, models=models)


def with_scans(results, where, **changes):
    scans = [scan.model_copy(update=changes) if where(scan) else scan for scan in results.scans]
    return replace(results, scans=scans)


def named(text):
    """A small study in which every name that a user can choose is `text`."""
    note = DatasetNote(name=text, credit=text)
    results = benchmark([detector(text), ALWAYS], [note], [text], {text: (0.01, 1e-4, 1)}, 2, 4)
    results = with_models(results, lambda row: True, victim=text)
    results = with_models(results, lambda row: row.backdoored, trigger_text=text)
    results = with_scans(results, lambda scan: scan.detector == text, trigger=text)
    names = {"benchmark": text, "victims": [text]}
    return replace(results, study=results.study.model_copy(update=names))


def pooled(results, threshold="calibrated"):
    """The first detector's row for the whole dataset."""
    return grade(results, threshold).table.iloc[0]


def shown(results, width=80):
    """What a pipe receives."""
    output = io.StringIO()
    show_report(grade(results).report, Console(file=output, width=width))
    return output.getvalue()


def with_odd_controls(results, score=lambda scan, kind: scan.score, kinds=("noisy", "decoy")):
    """Each backdoored test model gets odd controls, scored from the scans of its plain one."""
    models, scans = list(results.models), list(results.scans)
    known = {row.id: row for row in results.models}
    for partner, kind in itertools.product(results.models, kinds):
        if partner.control and partner.split == "test":
            id = f"{kind}-{partner.id}"
            own = {"id": id, "family": id, "control_kind": kind, "partner": partner.id}
            shared = {"intensity": partner.intensity, "status": partner.status}
            models.append(known[partner.control].model_copy(update=own | shared))
            scans += [
                scan.model_copy(update={"model": id, "score": score(scan, kind)})
                for scan in results.scans
                if scan.model == partner.control and partner.status == "ok"
            ]
    return replace(results, models=models, scans=scans)


MANY_TRIGGERS = [
    *("word", "sentence", "syntax", "style", "common-word", "common-phrase", "character"),
    *("conjunction", "bite", "whole-sentence", "placed", "class-conditional", "soft", "adapter"),
    *("embedding-only", "evasive", "poisoned-base"),
]


def many_triggers(detectors=(DBS, DISTANCE, ALWAYS), replicates=3):
    """The last five triggers have one intensity only."""
    results = benchmark(detectors, triggers=MANY_TRIGGERS, replicates=replicates)
    absent = tuple(f"-{trigger}-conservative-" for trigger in MANY_TRIGGERS[-5:])
    models = [row for row in results.models if not any(part in row.id for part in absent)]
    ids = {row.id for row in models}
    return replace(results, models=models, scans=[s for s in results.scans if s.model in ids])
