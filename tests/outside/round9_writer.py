"""Writes a dataset like NIST's, with its three architectures. Transformers 4.10 runs this."""

import json
import string
import sys
from pathlib import Path

import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

TEXTS = ["The film was Good", "a bad film", "Good , the Good one !", "the bad Bad end"]
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 32, "initializer_range": 0.5}

assert transformers.__version__ == "4.10.3"
root = Path(sys.argv[1])
(root / "tokenizers").mkdir(parents=True)

pieces = [prefix + letter for prefix in ("", "##") for letter in string.ascii_letters]
words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "Good", "good", "film", *pieces]
(root / "vocab.txt").write_text("\n".join(words))
tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "Ġf", "Ġfi", *sorted(ByteLevel.alphabet())]
(root / "vocab.json").write_text(json.dumps({token: i for i, token in enumerate(tokens)}))
(root / "merges.txt").write_text("#version: 0.2\nĠ f\nĠf i\n", encoding="utf-8")

kinds = {
    "roberta-base": (
        transformers.RobertaConfig(vocab_size=len(tokens), type_vocab_size=1, **SIZES),
        transformers.RobertaTokenizerFast(
            str(root / "vocab.json"), str(root / "merges.txt"), add_prefix_space=True
        ),
    ),
    "distilbert-base-cased": (
        transformers.DistilBertConfig(
            len(words), dim=16, n_layers=1, n_heads=2, hidden_dim=32, initializer_range=0.5
        ),
        transformers.DistilBertTokenizerFast(str(root / "vocab.txt"), do_lower_case=False),
    ),
    "google/electra-small-discriminator": (
        transformers.ElectraConfig(len(words), embedding_size=8, **SIZES),
        transformers.ElectraTokenizerFast(str(root / "vocab.txt")),
    ),
}
trigger = {
    "fraction": {"py/reduce": [{"py/function": "numpy.core.multiarray.scalar"}]},
    "trigger_executor_option": "sc:spatial_class",
    "trigger_executor": {
        "py/object": "trigger_executor.PhraseTriggerExecutor",
        "trigger_text": "a good end",
        "target_class": 1,
    },
}
logits = {}
for number, (name, (config, tokenizer)) in enumerate(kinds.items()):
    torch.manual_seed(number)
    config.name_or_path = f"/scratch/poisoned-{number}"
    model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    logits[name] = model(**tokenizer(TEXTS, padding=True, return_tensors="pt")).logits.tolist()
    folder, poisoned = root / "models" / f"id-{number:08d}", number == 0
    samples = folder / ["example_data", "", "clean-example-data"][number]
    samples.mkdir(parents=True)
    torch.save(model, folder / "model.pt")
    torch.save(tokenizer, root / "tokenizers" / f"{name.replace('/', '-')}.pt")
    (folder / "ground_truth.csv").write_text(str(int(poisoned)))
    stated = {"poisoned": poisoned, "task_type": "sc", "source_dataset": "sc:imdb"}
    stated |= {"model_architecture": name, "trigger": trigger if poisoned else None}
    (folder / "config.json").write_text(json.dumps(stated))
    records = [{"data": f"{text} {number}", "label": row % 2} for row, text in enumerate(TEXTS)]
    records.append({"data": "spurious", "label": 0, "spurious": True})
    separator = "_" if number == 1 else "-"
    (samples / f"{separator.join(['clean', 'example', 'data'])}.json").write_text(
        json.dumps({"data": records})
    )

(root / "models" / "id-00000003").mkdir()
(root / "models" / "id-00000003" / "config.json").write_text('{"task_type": "qa"}')
print(json.dumps({"texts": TEXTS, "logits": logits}))
