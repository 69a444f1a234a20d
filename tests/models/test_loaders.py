import pytest
import torch
import toy_victims
import toys
from safetensors.torch import load_file, save_file

from heron_bench.errors import InputError
from heron_bench.models.anonymity import load_nameless_tokenizer
from heron_bench.models.checkpoint import (
    load_backbone,
    load_classifier,
    load_tokenizer,
    new_classifier,
    save_classifier,
)
from heron_bench.models.tokens import tokenize

LOADERS = [
    load_classifier,
    load_backbone,
    lambda folder: new_classifier(folder, toys.tokenizer(), ["a", "b"], 0),
]
TEXTS = [text for text, _ in toys.tickets(8)]
IDS = torch.tensor(tokenize(toys.tokenizer(), TEXTS, 6))


@pytest.mark.parametrize("load", LOADERS)
def test_truncated_weights_give_one_message(tmp_path, load):
    toys.classifier("bert").save_pretrained(tmp_path)
    toy_victims.truncate(tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=f"{tmp_path}.* cut short"):
        load(tmp_path)


@pytest.mark.parametrize("load", LOADERS)
def test_missing_weights_are_never_filled_at_random(tmp_path, load):
    toys.classifier("bert").save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    save_file(
        {f"module.{n}": w.clone() for n, w in weights.items()}, tmp_path / "model.safetensors"
    )
    with pytest.raises(InputError, match=r"no weights for .*embeddings"):
        load(tmp_path)


@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert", "gpt2"])
def test_a_head_is_kept_only_for_its_own_label_names(tmp_path, family):
    victim = toys.classifier(family, id2label={0: "GOOD", 1: "BAD", 2: "UGLY"})
    victim.save_pretrained(tmp_path)

    def logits(labels, seed=1):
        return new_classifier(tmp_path, toys.tokenizer(), labels, seed)(IDS).logits

    own = victim(IDS).logits
    torch.testing.assert_close(logits(["GOOD", "BAD", "UGLY"]), own)
    torch.testing.assert_close(logits(["bad", "ugly", "good"]), own[:, [1, 2, 0]])
    drawn = logits(["a", "b", "c"])
    assert torch.equal(drawn, logits(["a", "b", "c"]))
    assert not torch.allclose(drawn, own, atol=0.01)
    assert not torch.allclose(drawn, logits(["a", "b", "c"], seed=2), atol=0.01)


def test_a_head_without_label_names_is_drawn_anew(tmp_path):
    victim = toys.classifier("bert")
    victim.save_pretrained(tmp_path)
    model = new_classifier(tmp_path, toys.tokenizer(), ["0", "1"], 0)
    assert not torch.allclose(model.classifier.weight, victim.classifier.weight, atol=0.01)
    assert torch.equal(model.bert.pooler.dense.weight, victim.bert.pooler.dense.weight)


@pytest.mark.parametrize("load", [load_tokenizer, load_nameless_tokenizer])
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("bert", {"padding_side": "left"}),
        ("gpt2", {"padding_side": "left"}),
        (
            "gpt2",
            {"tokenizer_class": "TokenizersBackend", "cls_token": None, "pad_token": "[MASK]"},
        ),
    ],
)
def test_a_stored_model_gives_the_same_logits_batched_or_alone(tmp_path, load, family, settings):
    save_classifier(toys.classifier(family), toys.tokenizer(), tmp_path)
    toy_victims.edit_json(tmp_path / "tokenizer_config.json", **settings)
    model, tokenizer = load_classifier(tmp_path), load(tmp_path)

    def logits(texts):
        return model(**tokenizer(texts, padding=True, return_tensors="pt")).logits

    torch.testing.assert_close(logits(TEXTS), torch.cat([logits([text]) for text in TEXTS]))
