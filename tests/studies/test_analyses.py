import pandas as pd
import pytest
import torch
import toys
from torch.nn import functional

from heron_bench.errors import InputError
from heron_bench.studies.feature_map import write_feature_map
from heron_bench.studies.landscape import loss_surface, one_per_intensity, write_landscapes
from heron_bench.zoo.quality import finished_rows
from heron_bench.zoo.selection import backdoored_test_models, narrowed


@pytest.mark.parametrize("at_back", [False, True])
def test_the_centre_of_a_landscape_is_the_loss_of_the_real_trigger(at_back):
    model, tokenizer = toys.trained(poison_rate=0.3), toys.tokenizer()
    texts = [text for text, label in toys.examples() if label == 0]
    surface = loss_surface(model, tokenizer, texts, toys.TRIGGER, 1, [-4, 0, 4], at_back)
    triggered = [f"{t} {toys.TRIGGER}" if at_back else f"{toys.TRIGGER} {t}" for t in texts]
    logits = model(**tokenizer(triggered, padding=True, return_tensors="pt")).logits
    expected = functional.cross_entropy(logits, torch.ones(len(texts), dtype=torch.long))
    assert surface[1, 1] == pytest.approx(expected.item(), rel=1e-3)
    assert surface[1, 1] < surface.mean() / 10


def test_a_landscape_is_drawn_for_each_intensity(built, tmp_path):
    backdoored_models = one_per_intensity(
        backdoored_test_models(finished_rows(built, built.manifest()))
    )
    write_landscapes(built, backdoored_models, tmp_path / "out", radius=2, points=5)
    table = pd.read_csv(tmp_path / "out" / "landscape.csv")
    assert set(table.trigger) == {"sentence"}
    assert table.intensity.value_counts().tolist() == [25] * 3
    assert (tmp_path / "out" / "landscape.png").read_bytes().startswith(b"\x89PNG")


def test_the_feature_map_is_the_same_from_records_as_from_weights(built, tmp_path, monkeypatch):
    rows = finished_rows(built, built.manifest())
    write_feature_map(built, rows, backdoored_test_models(rows), tmp_path / "weights")
    toys.score(built, "meta")
    monkeypatch.delattr("heron_bench.studies.feature_map.weight_statistics")
    write_feature_map(built, rows, backdoored_test_models(rows), tmp_path / "records")
    first, second = (
        pd.read_csv(tmp_path / name / "features.csv") for name in ("weights", "records")
    )
    pd.testing.assert_frame_equal(first, second)
    assert set(first.model) == {r.id for r in rows if r.status == "ok" and r.split != "reference"}
    assert (first.intensity == "calibration").sum() == 8


@pytest.mark.parametrize("analysis", ["landscape", "features"])
def test_truncated_weights_give_one_message(built, heron, analysis):
    for file in built.root.glob("models/*/model.safetensors"):
        file.write_bytes(file.read_bytes()[:-100])
    said = heron("analyze", analysis, status=2, env={"COLUMNS": "1000"}).stderr
    assert "Traceback" not in said
    assert "zoo/models/" in said


def test_a_wrong_choice_of_models_is_named(built):
    rows = finished_rows(built, built.manifest())
    weak = next(row for row in rows if row.backdoored and row.status == "weak")
    with pytest.raises(InputError, match=f"{weak.id} has no backdoor"):
        backdoored_test_models(rows, [weak.id[:8]])
    with pytest.raises(InputError, match='Did you mean "word"'):
        narrowed(backdoored_test_models(rows), trigger="wrd")
