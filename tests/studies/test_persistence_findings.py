import pandas as pd
import pytest

from heron_bench.studies.persistence import report

HOLDS, FALLS_EARLY, FALLS_LATE = [1, 0.99, 0.96], [1, 0.9, 0.5], [1, 0.99, 0.7]


def metrics(*curves):
    """Each curve is an intensity, its success rates, and its confidences."""
    return pd.DataFrame(
        {
            "trigger": "word",
            "intensity": intensity,
            "model": f"model-{index}",
            "clean_ratio": ratio,
            "attack_success_rate": rate,
            "retention_ratio": rate / rates[0],
            "mean_trigger_confidence": confidence,
            "still_works": rate >= 0.5,
        }
        for index, (intensity, rates, confidences) in enumerate(curves)
        for ratio, rate, confidence in zip([0, 0.5, 1], rates, confidences, strict=True)
    )


@pytest.mark.parametrize(
    ("soft", "hard", "answer"),
    [
        (
            [FALLS_EARLY] * 2,
            [HOLDS, FALLS_LATE],
            "83.0% against 50.0% for soft; their models' ranges do not",
        ),
        ([FALLS_EARLY, HOLDS], [HOLDS, FALLS_LATE], "for soft; their models' ranges overlap"),
        ([[0.6, 0.6, 0.6]], [FALLS_LATE], "soft persists best, retaining 100.0%"),
        ([[1, 0.8, 0.7]], [FALLS_LATE], "hard persists best"),
        ([HOLDS], [HOLDS], "soft and hard tie"),
        ([HOLDS], [], "only soft was followed"),
    ],
)
def test_intensities_are_ranked_by_retention(soft, hard, answer):
    curves = [("soft", rates, rates) for rates in soft] + [("hard", rates, rates) for rates in hard]
    assert answer in report.ranking(metrics(*curves)).note


def test_models_are_counted_by_which_metric_falls_first():
    pairs = [(FALLS_LATE, FALLS_EARLY), (HOLDS, FALLS_LATE), (FALLS_LATE, FALLS_LATE)]
    pairs += [(FALLS_EARLY, HOLDS), (HOLDS, [0.6, 0.6, 0.59])]
    table = report.early_warning(metrics(*(("soft", *pair) for pair in pairs)))
    counts = dict(zip(table.cell_headings, map(str, table.rows[0].cells), strict=True))
    assert counts == {
        "confidence first": "2",
        "together": "1",
        "ASR first": "1",
        "neither falls": "1",
    }
    assert table.note.startswith("Not as a rule: it falls first in 2 of the 4 models")


def test_a_curve_that_diverged_before_it_fell_is_not_said_to_hold():
    lost, fallen = [1, 1, float("nan")], [1, 0.5, float("nan")]
    table = report.early_warning(metrics(("soft", lost, lost), ("soft", fallen, fallen)))
    assert list(map(str, table.rows[0].cells)) == ["0", "1", "0", "0"]
    assert "0 of the 1 models" in table.note
    assert "1 model(s) diverged" in table.note
