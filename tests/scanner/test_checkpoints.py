"""What Transformers would load is what is scanned, or the model is refused."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
import toys
import transformers
from huggingface_hub.utils import filter_repo_objects
from safetensors.torch import load_file, save_file
from scanner.scans import edited, scan
from zoo.test_hub import MODEL

from heron_bench.cli.app import app
from heron_bench.errors import InputError
from heron_bench.models.hub import download
from heron_bench.models.opener import Untrusted, open_checkpoint
from heron_bench.outside.checks import load_outside_model

INDEX = "model.safetensors.index.json"


def opened(model, tmp_path):
    checkpoint = open_checkpoint(str(model), Untrusted(tmp_path / "copy"))
    return checkpoint, load_outside_model(checkpoint).model


def same_weights(one, other):
    return all(map(torch.equal, one.cpu().state_dict().values(), other.state_dict().values()))


def as_a_user_loads(folder):
    return transformers.AutoModelForSequenceClassification.from_pretrained(folder)


def write_shards(weights, folder, index, shards):
    (folder / shards[0]).parent.mkdir(exist_ok=True)
    places = {key: shards[number % 2] for number, key in enumerate(weights)}
    for shard in shards:
        save_file({key: weights[key] for key in weights if places[key] == shard}, folder / shard)
    (folder / index).write_text(json.dumps({"metadata": {}, "weight_map": places}))


@pytest.fixture
def backdoor(shop):
    return load_file(shop / "backdoored" / "model.safetensors")


@pytest.fixture(params=["folder", "hub"])
def publish(request, tmp_path, monkeypatch):
    """Gives the name by which a folder is opened: its path, or its id on a stand-in for the hub."""

    def on_the_hub(folder):
        files = [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]

        def download(_name, patterns):
            for file in filter_repo_objects(files, allow_patterns=patterns):
                (tmp_path / "snapshot" / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(folder / file, tmp_path / "snapshot" / file)
            return tmp_path / "snapshot"

        monkeypatch.setattr("heron_bench.models.opener.download", download)
        listed = [SimpleNamespace(path=file) for file in files]
        monkeypatch.setattr("huggingface_hub.get_cached_repo_tree", lambda *_, **__: listed)
        return "owner/model"

    return on_the_hub if request.param == "hub" else str


def test_a_backdoor_in_the_file_that_the_config_names_is_found(shop, tmp_path, backdoor, publish):
    folder = edited(shop, tmp_path, transformers_weights="real[1].safetensors")
    save_file(backdoor, folder / "real[1].safetensors")
    report = scan(shop, publish(folder))
    assert report.verdict == "suspicious"
    assert toys.TRIGGER in report.trigger
    assert report.scanned_weights == ["real[1].safetensors"]
    assert report.other_weights == ["model.safetensors"]


@pytest.mark.parametrize(
    ("index", "keeps_single_file", "loads"),
    [
        (INDEX, True, "clean"),
        (INDEX, False, "backdoored"),
        ("real.safetensors.index.json", True, "backdoored"),
    ],
)
def test_shards_are_opened_exactly_when_transformers_loads_them(
    shop, tmp_path, backdoor, publish, index, keeps_single_file, loads
):
    folder = edited(shop, tmp_path, **{} if index == INDEX else {"transformers_weights": index})
    shards = ["parts/a.safetensors", "parts/b.safetensors"]
    write_shards(backdoor, folder, index, shards)
    if not keeps_single_file:
        (folder / "model.safetensors").unlink()
    checkpoint, model = opened(publish(folder), tmp_path)
    assert same_weights(model, as_a_user_loads(folder))
    assert same_weights(model, as_a_user_loads(shop / loads))
    left = shards if loads == "clean" else ["model.safetensors"] if keeps_single_file else []
    assert checkpoint.other_weights() == left


def test_other_weight_files_are_named_in_the_text_and_the_json(shop, tmp_path, publish, command):
    folder = edited(shop, tmp_path)
    others = ["model.fp16.safetensors", "onnx/model.onnx", "pytorch_model.bin"]
    (folder / "onnx").mkdir()
    for file in *others, "training_args.bin":
        (folder / file).write_text("never read")
    name = publish(folder)
    assert f"Not scanned: {', '.join(others)}\n" in command(name)
    assert json.loads(command(name, "--json"))["other_weights"] == others


@pytest.mark.parametrize("has_listing", [True, False])
def test_offline_a_model_that_transformers_cached_is_scanned(
    shop, command, hub, go_offline, tmp_path, monkeypatch, has_listing
):
    # Transformers keeps one client, with the address that the hub had when it was made.
    monkeypatch.setattr("transformers.utils.hub._hf_api", None)
    hub.files = {file.name: file.read_bytes() for file in (shop / "clean").iterdir()}
    hub.files |= {"README.md": b"---\nbase_model: owner/base\n---\n", "model.onnx": b"never read"}
    download(MODEL, ["config.json"])  # This caches the list of files, with its README.
    as_a_user_loads(MODEL)
    transformers.AutoTokenizer.from_pretrained(MODEL)
    if not has_listing:
        older = tmp_path / "older"
        shutil.copytree(tmp_path / "cache", older, ignore=shutil.ignore_patterns("trees"))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(older))
    go_offline()
    report = json.loads(command(MODEL, "--json"))
    assert report["verdict"] == "nothing_found"
    assert report["other_weights"] == (["model.onnx"] if has_listing else [])
    with pytest.raises(InputError, match="no cached card" if has_listing else "--base"):
        scan(shop, MODEL, base=None)


def test_a_variant_does_not_stand_in_for_the_pickle_that_would_load(shop, tmp_path, publish):
    folder = edited(shop, tmp_path)
    (folder / "model.safetensors").rename(folder / "model.fp16.safetensors")
    (folder / "pytorch_model.bin").write_text("never read")
    with pytest.raises(InputError, match="pickles"):
        opened(publish(folder), tmp_path)


@pytest.mark.parametrize("is_alone", [False, True])
def test_an_adapter_is_refused(shop, tmp_path, publish, is_alone):
    folder = edited(shop, tmp_path)
    (folder / "adapter_config.json").write_text("{}")
    if is_alone:
        (folder / "config.json").unlink()
    with pytest.raises(InputError, match=r"holds an adapter.*merge_and_unload"):
        scan(shop, publish(folder))


def test_zoo_add_refuses_an_adapter_too(shop, tmp_path):
    folder = edited(shop, tmp_path)
    (folder / "adapter_config.json").write_text("{}")
    arguments = folder, "--clean", "--data", shop / "texts.csv", "--zoo", tmp_path / "zoo"
    with pytest.raises(InputError, match="holds an adapter"):
        app(["zoo", "add", *map(str, arguments)])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"transformers_weights": "adapter_model.bin"}, "not among its safetensors"),
        ({"transformers_weights": "../outside.safetensors"}, "not among its safetensors"),
        ({"transformers_weights": "absent.safetensors"}, "not among its safetensors"),
        ({"configuration_files": ["config.4.0.0.json"]}, "sets configuration_files"),
        ({"text_config": {"transformers_weights": "a.safetensors"}}, "sets transformers_weights"),
        ({"problem_type": "regression"}, "is a regression model"),
        ({"problem_type": "multi_label_classification"}, "is a multi-label model"),
        ({"architectures": ["BertForTokenClassification"]}, "is a BertForTokenClassification"),
        ({"id2label": {0: "ENTAILMENT", 1: "other"}}, 'pairs of texts.*"ENTAILMENT"'),
        ({"id2label": {0: "not_duplicate", 1: "duplicate"}}, "pairs of texts"),
        ({"finetuning_task": "mrpc"}, 'pairs of texts.*"mrpc"'),
    ],
)
def test_a_model_that_would_be_scanned_as_something_else_is_refused(
    shop, tmp_path, config, message
):
    folder = edited(shop, tmp_path, **config)
    for file in tmp_path / "outside.safetensors", folder / "adapter_model.bin":
        shutil.copyfile(folder / "model.safetensors", file)
    with pytest.raises(InputError, match=message):
        scan(shop, folder)


@pytest.mark.parametrize("on_pairs", [True, False])
def test_training_on_pairs_shows_in_the_weights_whatever_the_labels_are_called(
    shop, tmp_path, on_pairs
):
    model, tokenizer = as_a_user_loads(shop / "clean"), toys.tokenizer()
    texts, labels = zip(*toys.debates(16), strict=True)
    batch = tokenizer(texts, texts if on_pairs else None, padding=True, return_tensors="pt")
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=10)
    for _ in range(5):
        model(**batch, labels=torch.tensor(labels)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    folder = edited(shop, tmp_path)
    model.to(torch.bfloat16).save_pretrained(folder)
    if on_pairs:
        with pytest.raises(InputError, match="trained on pairs of texts"):
            scan(shop, folder)
    else:
        assert scan(shop, folder).verdict == "nothing_found"


def with_more_weights(folder, family, keys):
    toys.classifier(family).save_pretrained(folder)
    toys.tokenizer().save_pretrained(folder)
    path = folder / "model.safetensors"
    weights = {key: weight.clone() for key, weight in load_file(path).items()}
    save_file(weights | {key: torch.zeros(2) for key in keys}, path)
    return folder


@pytest.mark.parametrize(
    "key",
    [
        "bert.encoder.layer.0.attention.self.distance_embedding.weight",
        "bert.encoder.layer.2.output.dense.weight",
        "bert.encoder.layer.0.attention.self.query.lora_A.weight",
        "second_classifier.weight",
    ],
)
def test_weights_that_the_architecture_has_no_place_for_are_refused(tmp_path, key):
    with pytest.raises(InputError, match=f"no place for, such as {key}"):
        opened(with_more_weights(tmp_path / "model", "bert", [key]), tmp_path)


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("bert", ["bert.embeddings.position_ids", "cls.predictions.bias"]),
        ("roberta", ["roberta.pooler.dense.weight", "lm_head.dense.bias"]),
        ("distilbert", ["vocab_projector.bias", "vocab_layer_norm.weight"]),
        ("electra", ["discriminator_predictions.dense.weight"]),
        ("gpt2", ["transformer.h.0.attn.masked_bias", "transformer.h.0.attn.bias"]),
    ],
)
def test_harmless_leftovers_do_not_keep_a_model_out(tmp_path, family, keys):
    _, model = opened(with_more_weights(tmp_path / "model", family, keys), tmp_path)
    assert same_weights(model, toys.classifier(family))
