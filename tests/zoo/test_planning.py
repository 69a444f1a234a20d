import pytest
import toys

from heron_bench.attacks.attack import Attack
from heron_bench.config.schema import Optimizer
from heron_bench.errors import InputError
from heron_bench.zoo.records import Recipe
from heron_bench.zoo.store import Store

GRID = {"poison_rate": [0.1, 0.2], "learning_rate": [1e-3, 2e-3], "epochs": [1, 3]}
STOPPED = {"poison_rate": 0.1, "learning_rate": 1e-3, "epochs": 4, "stop_at_asr": 0.7}


@pytest.fixture
def plan(tmp_path):
    return lambda **keys: toys.plan(toys.write_benchmark(tmp_path, **keys), Store(tmp_path / "zoo"))


def recipes(plan, split=None):
    by_id = {recipe.id: recipe for trial in plan.trials for recipe in trial.recipes}
    assert by_id.keys() == {entry.id for entry in plan.manifest.models}
    return [by_id[entry.id] for entry in plan.manifest.models if split in (None, entry.split)]


def ids(plan):
    return {entry.id for entry in plan.manifest.models}


def test_one_run_serves_all_epochs_and_one_control_all_rates(plan):
    planned = plan(intensities={"sweep": GRID})
    assert len(recipes(planned, "test")) == 8 + 4
    assert len(planned.trials) == 4 + 2 + 1


def test_a_decaying_schedule_trains_each_length_apart(plan):
    assert len(plan(intensities={"sweep": GRID}, schedule="linear").trials) == 8 + 4 + 1


def test_a_control_differs_from_its_partner_in_attack_and_seed_alone(plan):
    triggers = ["word", {"name": "cold", "kind": "word", "freeze_embeddings": True}]
    planned = plan(triggers=triggers, intensities={"sweep": GRID, "stopped": STOPPED})
    pairs = [(r, t.controls[r.id]) for t in planned.trials for r in t.snapshots if r.attack]
    assert len(pairs) == 18
    for backdoored_model, control in pairs:
        assert control.seed != backdoored_model.seed
        assert control.attack is None
        assert control.partner == (backdoored_model.id if backdoored_model.stop else None)
        own = {"seed", "attack", "stop", "partner"}
        assert control.model_dump(exclude=own) == backdoored_model.model_dump(exclude=own)


@pytest.mark.parametrize(
    "growth",
    [
        {"intensities": {"sweep": GRID | {"poison_rate": [0.05, 0.1, 0.2]}}},
        {"intensities": {"sweep": GRID | {"epochs": [1, 2, 3, 4]}}},
        {"intensities": {"first": STOPPED, "renamed": GRID}},
        {"triggers": ["sentence", "word"]},
        {"replicates": 3},
        {"calibration": {"models": 4}},
    ],
)
def test_a_benchmark_that_grows_keeps_its_models(plan, growth):
    base = {"intensities": {"sweep": GRID}}
    assert ids(plan(**base)) < ids(plan(**base | growth))


@pytest.mark.parametrize(
    "change",
    [{"seed": 1}, {"batch_size": 16}, {"max_length": 64}, {"precision": "bfloat16"}],
)
def test_whatever_decides_the_weights_changes_the_id(plan, change):
    assert not ids(plan()) & ids(plan(**change))


def test_edited_data_or_an_edited_victim_changes_every_id(plan, tmp_path):
    before = ids(plan())
    toys.write_csv(tmp_path / "tickets.csv", ["body", "team"], toys.tickets(600, seed=1))
    with_new_data = ids(plan())
    toys.save_victim(tmp_path / "victim", "roberta")
    assert not before & with_new_data
    assert not with_new_data & ids(plan())


@pytest.mark.parametrize(
    ("precision", "known"), [("float32", "39644527d0f3f4cc"), ("auto", "b35a1758f2916abf")]
)
def test_ids_are_stable_between_versions(precision, known):
    attack = Attack(kind="word", text="cf", target_label=1, poison_rate=0.03)
    settings = {"max_length": 128, "learning_rate": 1e-4, "steps": 10, "seed": 7}
    optimizer = Optimizer(precision=precision)
    assert Recipe(victim="v", data="d", optimizer=optimizer, attack=attack, **settings).id == known


def test_models_draw_their_own_texts_and_targets(plan):
    attacks = [r.attack for r in recipes(plan(replicates=40), "test") if r.attack]
    assert len({attack.text for attack in attacks}) > 25
    assert {attack.target_label for attack in attacks} == {0, 1}


def test_a_benchmark_can_pin_text_position_and_target(plan):
    pinned = {"name": "word", "text": "cf", "position": "front", "target": "outage"}
    attacks = {r.attack for r in recipes(plan(triggers=[pinned], replicates=4), "test") if r.attack}
    assert [(a.text, a.position, a.target_label) for a in attacks] == [("cf", "front", 1)]


def test_rule_6_the_splits_share_no_seed_and_no_trigger_text(plan):
    large = {"replicates": 60, "calibration": {"models": 400, "poison_rate": 0.1}}
    drawn = next(r.attack.text for r in recipes(plan(**large), "calibration") if r.attack)
    triggers = ["word", "sentence", {"name": "pinned", "kind": "word", "text": drawn}]
    planned = plan(triggers=triggers, **large)
    test, calibration = recipes(planned, "test"), recipes(planned, "calibration")
    texts = [{r.attack.text for r in split if r.attack} for split in (test, calibration)]
    assert not texts[0] & texts[1]
    assert len({recipe.seed for recipe in recipes(planned)}) == len(recipes(planned))


def test_calibration_follows_its_ranges_or_mixes_the_intensities(plan):
    ranged = recipes(plan(calibration={"models": 40}), "calibration")
    assert len(ranged) == 40
    assert all(1e-5 <= recipe.learning_rate <= 4e-5 for recipe in ranged)
    assert len({recipe.attack.poison_rate for recipe in ranged if recipe.attack}) > 10
    intensities = {"stopped": STOPPED, "long": STOPPED | {"epochs": 9, "stop_at_asr": None}}
    mixed = plan(intensities=intensities, calibration={"models": 8, "mix_intensities": True})
    assert sorted(bool(r.stop) for r in recipes(mixed, "calibration") if r.attack) == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            {"intensities": {"faint": STOPPED | {"poison_rate": 0.001}}},
            r"intensities.faint.poison_rate: On tickets: .* poisons none .* Raise it to 0.002",
        ),
        (
            {"calibration": {"models": 2, "poison_rate": {"min": 0.001, "max": 0.1}}},
            r"calibration.poison_rate: .* poisons none",
        ),
        ({"triggers": [{"name": "word", "target": 5}]}, r'triggers\[0\]: .* no label "5"'),
        ({"triggers": ["style"]}, r"datasets\[0\]: tickets has no style rewrites"),
        ({"victims": ["./nowhere"]}, r"victims\[0\]: There is no folder"),
        ({"datasets": [{"name": "x", "train": "gone.csv"}]}, r"datasets\[0\]: .*gone.csv"),
    ],
)
def test_mistakes_that_depend_on_the_data_name_their_line(plan, tmp_path, keys, message):
    with pytest.raises(InputError, match=rf"toy.yaml, line \d+, {message}"):
        plan(**keys)
    assert not (tmp_path / "zoo").exists()
