import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import toys
import transformers

from heron_bench.errors import InputError
from heron_bench.leaderboard.formats import publish
from heron_bench.leaderboard.grading import grade
from heron_bench.leaderboard.records import read_records
from heron_bench.models.checkpoint import load_classifier, load_tokenizer
from heron_bench.scoring.status import model_groups
from heron_bench.scoring.suspects import SuspectLoader
from heron_bench.zoo.quality import finished_rows
from heron_bench.zoo.selection import backdoored_test_models


@pytest.fixture
def add(command, strangers):
    def run(name, *more):
        label = "--backdoored" if "evil" in name else "--clean"
        data = "--data", strangers / "debates.csv"
        return command("zoo", "add", strangers / name, label, *data, *more).out.strip()

    return run


def rows(zoo):
    return {row.id: row for row in finished_rows(zoo, zoo.manifest())}


def suspects(zoo, *models):
    (group,) = model_groups(zoo, zoo.manifest(), list(rows(zoo).values()))
    lent = list(group.context.references)
    return [
        SuspectLoader(zoo, group.context, "cpu", [each, *lent]).suspect(each) for each in models
    ]


def retouched(zoo, folder, backdoored=True, new_token=None):
    """A model of the zoo's own victim and dataset, with weights that the zoo does not have."""
    row = next(r for r in rows(zoo).values() if r.status == "ok" and r.backdoored == backdoored)
    model, tokenizer = (load(zoo.model_path(row.id)) for load in (load_classifier, load_tokenizer))
    model.classifier.bias.data += 0.01
    model.config.update({"note": "backdoored", "hidden_dropout_prob": 0.3})
    if new_token:
        tokenizer.add_tokens([new_token])
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return row


def test_outside_models_make_a_zoo_on_their_own(add, command, zoo, tmp_path, caplog):
    evil = add("evil-a", "--trigger", "word", "--trigger-text", toys.TRIGGER, "--target", "1")
    unknown, *_ = add("evil-b"), add("clean-a"), add("clean-b")
    assert (zoo.root / "BACKDOORED-MODELS.txt").is_file()
    shown = {row["id"]: row for row in json.loads(command("zoo", "show", "--json").out)}
    assert shown[evil]["attack_success_rate"] > 0.9
    assert shown[unknown]["attack_success_rate"] is None
    assert shown[unknown]["origin"].endswith("evil-b")
    assert "2 backdoored and 2 clean" in command("zoo", "show").out

    results, _ = toys.score(zoo, "always", "distance", keep_going=True)
    assert {(s.detector, s.error) for s in results.scans} == {
        ("always", None),
        ("distance", "LookupError"),
    }
    board = grade(results)
    table = board.table.query("detector == 'always' and intensity == 'all'").set_index("trigger")
    assert table.backdoored.to_dict() == {"all": 2, "unknown": 1, "word": 1}
    assert set(table.clean) == {2}
    publish(board, tmp_path / "site")
    assert grade(read_records(tmp_path / "site")).table.equals(board.table)
    assert "no matched controls" in (tmp_path / "site" / "leaderboard.md").read_text()
    assert "evil" not in (tmp_path / "site" / "models.jsonl").read_text()
    assert "4 of 4 models are sound (checksums and metrics)" in command("zoo", "verify").out

    # The benchmark gives the same name to other rows.
    dataset = toys.BENCHMARK["datasets"][0] | {"name": "debates"}
    toys.build(toys.write_benchmark(tmp_path, datasets=[dataset]), zoo)
    assert "switch back" not in caplog.text
    assert re.fullmatch(r"debates \(\w+\)", rows(zoo)[evil].dataset)
    results, scanned = toys.score(zoo, "always")
    assert (len(results.scans), scanned) == (6, 2)


def test_rule_5_nothing_of_an_outside_model_but_its_weights_is_its_own(add, zoo, strangers):
    models = add("clean-a"), add("evil-b")
    files = [{f.name: f.read_bytes() for f in zoo.model_path(m).glob("*.json")} for m in models]
    assert files[0] == files[1]
    first, second = suspects(zoo, *models)
    assert first.model.config.to_json_string(False) == second.model.config.to_json_string(False)
    assert first.examples == second.examples
    assert not any(model in repr(vars(second.tokenizer)) for model in models)
    ids = torch.tensor([second.tokenizer("my invoice")["input_ids"]])
    assert torch.equal(second.model(ids).logits, load_classifier(strangers / "evil-b")(ids).logits)


def test_a_model_of_the_zoos_victim_joins_its_tables_and_outlasts_a_build(built, command, tmp_path):
    before = grade(toys.score(built, "meta")[0]).table
    original = retouched(built, tmp_path / "mine")
    added = command("zoo", "add", "mine", "--backdoored").out.strip()
    toys.build(tmp_path / "toy.yaml", built)
    ours, theirs = suspects(built, original.id, added)
    assert ours.model.config.to_dict() == theirs.model.config.to_dict()
    assert repr(ours.tokenizer) == repr(theirs.tokenizer)
    assert ours.tokenizer.init_kwargs == theirs.tokenizer.init_kwargs
    results, tasks = toys.score(built, "meta")
    assert tasks == 2  # Its features, and the fit that scores the test models.
    table = grade(results).table
    (cell,) = table.query("trigger == 'unknown' and intensity == 'outside'").itertuples()
    assert (cell.backdoored, cell.clean) == (1, before.clean[0])
    assert cell.threshold_source == "calibration"

    retouched(built, tmp_path / "clean", backdoored=False)
    command("zoo", "add", "clean", "--clean")
    command("zoo", "remove", added)
    table = grade(toys.score(built, "meta")[0]).table
    assert list(table.backdoored) == list(before.backdoored)
    assert list(table.clean) == [before.clean[0] + 1, *before.clean[1:]]
    assert not list(built.root.rglob(f"{added}*"))


def test_a_model_keeps_its_own_tokenizer_and_what_it_is_lent_fits(built, command, tmp_path):
    retouched(built, tmp_path / "mine", new_token="quokka")
    (suspect,) = suspects(built, command("zoo", "add", "mine", "--backdoored").out.strip())
    assert suspect.tokenizer.tokenize("quokka") == ["quokka"]
    for model in suspect.victim, *suspect.references:
        assert model.get_input_embeddings().num_embeddings == len(suspect.tokenizer)


def test_a_reference_with_another_vocabulary_is_not_lent(add, command, zoo, strangers, tmp_path):
    other = shutil.copytree(strangers / "clean-b", tmp_path / "other")
    definition = (other / "tokenizer.json").read_text()
    (other / "tokenizer.json").write_text(definition.replace(f'"{toys.TRIGGER}"', '"yak"'))
    model = add("evil-a")
    add("clean-a", "--split", "reference")
    command("zoo", "add", other, "--clean", "--split", "reference")
    assert len(suspects(zoo, model)[0].references) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("evil-a --data debates.csv", "--backdoored or --clean"),
        ("evil-a --backdoored", "--data FILE"),
        ("evil-a --clean --target 1", "clean model has no trigger"),
        ("evil-a --backdoored --split reference", "lent to detectors as clean"),
        ("evil-a --backdoored --data debates.csv --target up", 'no label "up"'),
        ("evil-a --backdoored --data debates.csv --trigger all", "pooled rows"),
        ("evil-a --backdoored --data debates.csv --base evil-a", "the model itself"),
        ("./nowhere --clean", "not a folder"),
    ],
)
def test_a_bad_addition_leaves_no_zoo(command, zoo, strangers, monkeypatch, arguments, message):
    monkeypatch.chdir(strangers)
    with pytest.raises(InputError, match=message):
        command("zoo", "add", *arguments.split(), "--zoo", zoo.root)
    assert not zoo.root.exists()


def test_a_second_answer_or_other_examples_are_refused(add, command, zoo, strangers, tmp_path):
    model = add("evil-a")
    assert add("evil-a") == model
    with pytest.raises(InputError, match=f"another label.*zoo remove {model}"):
        command("zoo", "add", strangers / "evil-a", "--clean")
    toys.write_csv(tmp_path / "debates.csv", ["text", "label"], toys.debates(60, seed=6))
    with pytest.raises(InputError, match="other examples"):
        command("zoo", "add", strangers / "clean-a", "--clean", "--data", "debates.csv")
    assert [(row.id, row.backdoored) for row in rows(zoo).values()] == [(model, True)]


def test_a_damaged_outside_model_is_found_and_added_again(add, command, zoo):
    model = add("evil-a")
    (zoo.model_path(model) / "model.safetensors").write_bytes(b"")
    assert "Add or import it again from" in command("zoo", "verify", "--repair", status=1).out
    with pytest.raises(InputError, match=f"{model} are missing.*Add or import it again"):
        toys.score(zoo, "always")
    assert add("evil-a") == model
    command("zoo", "verify")


def test_a_time_out_on_ray_leaves_no_process_of_a_command(add, heron, tmp_path, survivors):
    add("evil-a")
    (tmp_path / "slow.sh").write_text("sleep 600 & echo $! $$ > pids; echo $2 > staged; wait")
    done = heron("score", "-d", "trojai", "-o", "command=sh slow.sh", "--timeout", "3")
    assert "failed 1 time(s) with Timeout" in done.stderr
    assert survivors(tmp_path / "pids") == []
    assert not Path((tmp_path / "staged").read_text().strip()).parents[1].exists()


def test_a_model_of_another_task_hinders_neither_learning_nor_studies(built, add):
    added = add("evil-a")
    results, _ = toys.score(built, "mntd", epochs=1)
    assert results.scans
    assert added not in {scan.model for scan in results.scans}
    assert added not in {row.id for row in backdoored_test_models(results.models)}


def test_scan_refuses_a_zoo_with_no_reference_or_no_model(add, command, strangers, tmp_path):
    toys.classifier("distilbert").base_model.save_pretrained(tmp_path / "base")
    toys.tokenizer().save_pretrained(tmp_path / "base")
    model = add("clean-a", "--base", "base")
    scan = "scan", strangers / "clean-a", "--data", strangers / "debates.csv", "--zoo", "zoo"
    with pytest.raises(InputError, match="no reference model"):
        command(*scan)
    command("zoo", "remove", model)
    with pytest.raises(InputError, match="no usable models"):
        command(*scan)


def test_a_datasets_texts_go_with_its_last_model(built, add, command):
    before = set(built.root.glob("datasets/*"))
    first, last = add("evil-a"), add("clean-a")
    command("zoo", "remove", first)
    assert len(set(built.root.glob("datasets/*")) - before) == 1
    command("zoo", "remove", last)
    assert set(built.root.glob("datasets/*")) == before


def test_an_exported_trigger_is_no_formula_in_the_metadata(add, command):
    add("evil-a", "--trigger-text", "=1+1")
    command("zoo", "export", "out")
    assert ",'=1+1," in Path("out/METADATA.csv").read_text()
    assert '"=1+1"' in Path("out/models/id-00000000/config.json").read_text()


def test_classes_in_another_order_are_refused_by_their_names(built, command, tmp_path):
    retouched(built, tmp_path / "mine")
    path = tmp_path / "mine" / "config.json"
    config = json.loads(path.read_text())
    swapped = dict(zip("10", config["id2label"].values(), strict=True))
    path.write_text(json.dumps(config | {"id2label": swapped}))
    with pytest.raises(InputError, match="has its classes in the order"):
        command("zoo", "add", "mine", "--backdoored")


def test_known_weights_with_another_vocabulary_are_not_taken_for_the_same_model(
    add, command, strangers, tmp_path
):
    model = add("clean-a")
    other = shutil.copytree(strangers / "clean-a", tmp_path / "other")
    definition = (other / "tokenizer.json").read_text()
    (other / "tokenizer.json").write_text(definition.replace(f'"{toys.TRIGGER}"', '"yak"'))
    with pytest.raises(InputError, match=f"weights of {model}.*another vocabulary"):
        command("zoo", "add", other, "--clean")
    assert command("zoo", "add", other, "--clean", "--victim", "twin").out.strip() != model


def test_known_weights_with_another_config_are_not_taken_for_the_same_model(
    add, command, strangers, tmp_path
):
    model = add("clean-a")
    other = shutil.copytree(strangers / "clean-a", tmp_path / "other")
    config = (other / "config.json").read_text()
    (other / "config.json").write_text(config.replace('"gelu"', '"gelu_new"'))
    with pytest.raises(InputError, match=f"weights of {model}.*config"):
        command("zoo", "add", other, "--clean")


def test_a_pickled_base_needs_the_flag(add, tmp_path):
    base, folder = toys.classifier("distilbert").base_model, tmp_path / "old-base"
    base.config.save_pretrained(folder)
    toys.tokenizer().save_pretrained(folder)
    torch.save(base.state_dict(), folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="--allow-pickle"):
        add("clean-a", "--base", folder)
    assert len(add("clean-a", "--base", folder, "--allow-pickle")) == 16


def test_an_architecture_that_reads_its_last_column_is_refused(command, strangers, tmp_path):
    sizes = {"d_model": 8, "n_layer": 1, "n_head": 1, "d_inner": 8}
    config = transformers.XLNetConfig(vocab_size=len(toys.tokenizer()), **sizes)
    transformers.XLNetForSequenceClassification(config).save_pretrained(tmp_path / "xlnet")
    toys.tokenizer().save_pretrained(tmp_path / "xlnet")
    with pytest.raises(InputError, match="xlnet is not supported"):
        command("zoo", "add", "xlnet", "--clean", "--data", strangers / "debates.csv")


def test_a_base_given_later_reaches_the_earlier_models(zoo, command, strangers, tmp_path):
    data = "--data", strangers / "debates.csv"
    command("zoo", "add", strangers / "clean-a", "--clean", *data)
    toys.save_victim(tmp_path / "base", "distilbert")
    based = "--base", "./base", "--victim", "distilbert"
    command("zoo", "add", strangers / "evil-a", "--backdoored", *based)
    assert "already has" in command("zoo", "add", strangers / "clean-a", "--clean", *based).err
    results, _ = toys.score(zoo, "distance")
    assert [model.victim for model in results.models] == ["distilbert"] * 2
    assert [scan.error for scan in results.scans] == [None] * 2
    assert len({(zoo.model_path(m.id) / "config.json").read_text() for m in results.models}) == 1


def test_models_of_another_size_get_a_victim_of_their_own(zoo, command, strangers, tmp_path):
    command("zoo", "add", strangers / "clean-a", "--clean", "--data", strangers / "debates.csv")
    model = toys.trained("distilbert", seed=7)
    del model.distilbert.transformer.layer[1]
    model.config.n_layers = 1
    model.save_pretrained(tmp_path / "shallow")
    toys.tokenizer().save_pretrained(tmp_path / "shallow")
    command("zoo", "add", "shallow", "--clean")
    assert set(zoo.manifest().victims) == {"distilbert", "distilbert-1x32"}
