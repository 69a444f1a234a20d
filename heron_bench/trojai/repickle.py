"""Builds a model from plain files and pickles it: `python repickle.py FOLDER MODEL TOKENIZER`.

A detector's own Python runs this. So it imports nothing of heron-bench, and keeps to what Python
3.6, torch 1.8 and Transformers 4.10 have.
"""

import json
import sys
from pathlib import Path
from typing import Any

DESCRIPTION, TOKENIZER, WEIGHTS = "description.json", "tokenizer.json", "weights.npz"
NO_LIBRARIES = 3
_LOGIT_TOLERANCE = 0.05  # The probe may have run on a GPU's tensor cores.


def save(model: Any, tokenizer: Any, model_file: str, tokenizer_file: str) -> str:
    import torch
    import transformers

    device = model.device
    try:
        torch.save(model.cpu(), model_file)
    finally:
        model.to(device)
    torch.save(tokenizer, tokenizer_file)
    return f"torch {torch.__version__}, transformers {transformers.__version__}"


def _build(folder: Path) -> Any:
    import numpy as np
    import torch
    import transformers

    described = json.loads((folder / DESCRIPTION).read_text())
    config = transformers.AutoConfig.for_model(**described["config"])
    config.name_or_path = described["name"]
    model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    weights = {name: torch.from_numpy(array) for name, array in np.load(folder / WEIGHTS).items()}
    # Releases differ in which buffers they store. The probe below shows any real gap.
    model.load_state_dict(weights, strict=False)
    _join_merges(folder / TOKENIZER)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(folder / TOKENIZER), **described["tokenizer"]
    )
    tokenizer.name_or_path = described["name"]
    probe = described["probe"]
    if tokenizer(probe["text"])["input_ids"] != probe["ids"]:
        sys.exit("its tokenizer splits a text differently there")
    with torch.no_grad():
        logits = model(torch.tensor([probe["ids"]]))[0][0]
    if not torch.allclose(logits, torch.tensor(probe["logits"]), atol=_LOGIT_TOLERANCE):
        sys.exit("it gives other logits there")
    return model, tokenizer


def _join_merges(path: Path) -> None:
    """Before 0.20, `tokenizers` reads a merge only as one string."""
    definition = json.loads(path.read_bytes())
    merges = definition["model"].get("merges", [])
    if merges and not any(" " in part for merge in merges for part in merge):
        definition["model"]["merges"] = [" ".join(merge) for merge in merges]
        path.write_text(json.dumps(definition))


if __name__ == "__main__":
    from importlib.util import find_spec

    if not (find_spec("torch") and find_spec("transformers")):
        print("it lacks torch or transformers", file=sys.stderr)
        sys.exit(NO_LIBRARIES)
    model, tokenizer = _build(Path(sys.argv[1]))
    print(save(model, tokenizer, sys.argv[2], sys.argv[3]))
