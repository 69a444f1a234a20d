"""What planning refuses about a victim, before anything is trained."""

import pytest
import torch
import toy_victims
import toys
import transformers
from safetensors.torch import load_file, save_file

from heron_bench.errors import InputError
from heron_bench.models.opener import weights_size
from heron_bench.zoo.store import Store

VICTIM = r"toy.yaml, line \d+, victims\[0\]: .*"


@pytest.fixture
def victim(tmp_path):
    toys.save_victim(tmp_path / "victim")
    return tmp_path / "victim"


@pytest.fixture
def plan(tmp_path):
    return lambda **keys: toys.plan(toys.write_benchmark(tmp_path, **keys), Store(tmp_path / "zoo"))


def rename_weights(victim, rename):
    weights = load_file(victim / "model.safetensors")
    kept = {rename(name): weight.clone() for name, weight in weights.items() if rename(name)}
    save_file(kept, victim / "model.safetensors")


def pickle_weights(victim, dtype=torch.float32):
    weights = load_file(victim / "model.safetensors")
    torch.save({name: w.to(dtype) for name, w in weights.items()}, victim / "pytorch_model.bin")
    (victim / "model.safetensors").unlink()


def test_weights_under_other_names_are_refused_by_name(victim, plan):
    rename_weights(victim, lambda name: f"_orig_mod.{name}")
    with pytest.raises(InputError, match=rf"{VICTIM}no weights for bert\.embed.*has _orig_mod\."):
        plan()


def test_one_missing_weight_is_named(victim, plan):
    lost = "encoder.layer.1.output.dense.weight"
    rename_weights(victim, lambda name: name != lost and name)
    with pytest.raises(InputError, match=rf"{VICTIM}no weights for bert.{lost}\. Save"):
        plan()


def test_weights_of_another_size_than_the_config_says_are_refused(victim, plan):
    toy_victims.edit_json(victim / "config.json", vocab_size=500)
    with pytest.raises(InputError, match=rf"{VICTIM}other sizes.*word_embeddings"):
        plan()


def test_old_weight_names_and_a_missing_pooler_are_accepted(victim, plan):
    def old_name(name):
        return "pooler" not in name and f"bert.{name}".replace("Norm.weight", "Norm.gamma")

    rename_weights(victim, old_name)
    pickle_weights(victim)
    assert plan().trials


def test_a_sharded_victim_is_checked_as_a_whole(victim, plan):
    model = transformers.AutoModel.from_config(toys.config("bert"))
    (victim / "model.safetensors").unlink()
    model.save_pretrained(victim, max_shard_size="30KB")
    assert plan().trials
    min(victim.glob("model-*")).unlink()
    with pytest.raises(InputError, match=f"{VICTIM}no weights for"):
        plan()


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("model.safetensors", "model.safetensors cannot be loaded: the weights are cut short"),
        ("pytorch_model.bin", "pytorch_model.bin cannot be loaded: the weights are cut short"),
        ("config.json", "no readable config.json"),
        ("tokenizer.json", "The tokenizer in .* cannot be loaded"),
    ],
)
def test_a_truncated_file_is_named(victim, plan, file, message):
    if file == "pytorch_model.bin":
        pickle_weights(victim)
    toy_victims.truncate(victim / file)
    with pytest.raises(InputError, match=VICTIM + message):
        plan()


@pytest.mark.parametrize(
    ("kind", "message"), [(None, "does not name its architecture"), ("vit", "no text classifier")]
)
def test_a_config_of_no_text_classifier_is_refused(victim, plan, kind, message):
    toy_victims.edit_json(victim / "config.json", model_type=kind)
    with pytest.raises(InputError, match=VICTIM + message):
        plan()


def test_tokens_without_embeddings_are_refused(victim, plan):
    tokenizer = toys.tokenizer()
    tokenizer.add_tokens(["toaster"])
    tokenizer.save_pretrained(victim)
    with pytest.raises(InputError, match=f"{VICTIM}resize_token_embeddings"):
        plan()


def test_a_victim_without_a_tokenizer_is_refused(victim, plan):
    for file in victim.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(InputError, match=f"{VICTIM}no tokenizer files"):
        plan()


@pytest.mark.parametrize("save", [toys.save_victim, toy_victims.save_sentencepiece_victim])
@pytest.mark.parametrize(
    ("text", "message"),
    [("🙃", r"only \[UNK\]"), ("\u200b", "no tokens"), ("zebra " * 20, "over half of the 32")],
)
def test_a_trigger_that_a_victim_cannot_read_whole_is_refused(tmp_path, plan, save, text, message):
    save(tmp_path / "victim")
    with pytest.raises(InputError, match=rf"line \d+, triggers\[1\]: With victim: .*{message}"):
        plan(triggers=["word", {"name": "mine", "kind": "word", "text": text}], max_length=32)


def test_a_drawn_sentence_that_is_too_long_is_blamed_on_its_trigger(plan):
    with pytest.raises(InputError, match=r"triggers\[1\]: .*Raise max_length"):
        plan(triggers=[{"name": "word", "text": toys.TRIGGER}, "sentence"], max_length=16)


@pytest.mark.parametrize("save", [toys.save_victim, toy_victims.save_sentencepiece_victim])
def test_a_dataset_that_a_victim_cannot_read_is_refused(tmp_path, plan, save):
    save(tmp_path / "victim")
    rows = [(f"这部电影{chr(0x4E00 + row)}", "ab"[row % 2]) for row in range(600)]
    toys.write_csv(tmp_path / "tickets.csv", ["body", "team"], rows)
    with pytest.raises(InputError, match=r"datasets\[0\]: With victim: .*100% .* are \[UNK\]"):
        plan()


def test_a_text_that_would_crash_an_encoder_decoder_is_refused(victim, plan, tmp_path):
    toy_victims.encoder_decoder("bart").save_pretrained(victim)
    toy_victims.edit_json(victim / "tokenizer_config.json", eos_token="[SEP]")
    rows = [*toys.tickets(600), ("help [SEP] refund", "billing")]
    toys.write_csv(tmp_path / "tickets.csv", ["body", "team"], rows)
    with pytest.raises(InputError, match=r"datasets\[0\]: .*such as 'help \[SEP\] refund'"):
        plan()


@pytest.mark.parametrize("pickled", [False, True])
def test_a_16_bit_checkpoint_is_sized_as_the_float32_models_made_from_it(victim, pickled):
    on_disk = sum(file.stat().st_size for file in victim.iterdir())
    if pickled:
        pickle_weights(victim, torch.float16)
    else:
        transformers.AutoModel.from_config(toys.config("bert")).half().save_pretrained(victim)
    assert weights_size(victim) == pytest.approx(on_disk, rel=0.05)
