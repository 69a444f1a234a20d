"""The loss around a model's true trigger, as a trigger-inversion search would meet it."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import numpy.typing as npt
import pandas as pd
import torch
from matplotlib.figure import Figure
from torch.nn import functional
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from heron_bench.detectors.search import SlottedTexts, text_span
from heron_bench.errors import InputError
from heron_bench.models.checkpoint import load_classifier, load_tokenizer, longest_input
from heron_bench.models.classifier import Classifier
from heron_bench.models.tokens import tokenize
from heron_bench.reports.folders import OutputFolder
from heron_bench.reports.plots import drawable, figure_bytes, new_figure, tidy
from heron_bench.reports.renderers import spreadsheet_csv
from heron_bench.zoo.records import ModelRow
from heron_bench.zoo.store import Store

Losses = npt.NDArray[np.float64]

_TEXTS = 20
_LONGEST_TEXT = 100
_PANELS_IN_A_ROW = 4


def one_per_intensity(backdoored_models: Sequence[ModelRow]) -> list[ModelRow]:
    """From the first victim, dataset and inserted trigger; a sentence if there is one."""
    inserted = [row for row in backdoored_models if row.trigger_text] or backdoored_models
    first = next((row for row in inserted if row.trigger == "sentence"), inserted[0])
    chosen: dict[str | None, ModelRow] = {}
    for row in inserted:
        if (row.victim, row.dataset, row.trigger) == (first.victim, first.dataset, first.trigger):
            chosen.setdefault(row.intensity, row)
    return list(chosen.values())


@torch.inference_mode()
def loss_surface(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    texts: Sequence[str],
    trigger: str,
    target_label: int,
    offsets: Sequence[float],
    at_back: bool = False,
) -> Losses:
    """The loss towards the target, (y, x), as the trigger's embeddings move in a random plane.

    Each token moves in units of its own embedding's length, after Li et al. (2018), so that
    models of different scales can be compared.
    """
    classifier = Classifier(model)
    tokens = tokenizer(" " * at_back + trigger, add_special_tokens=False)["input_ids"]
    length = min(_LONGEST_TEXT + len(tokens), longest_input(model))
    sequences = tokenize(tokenizer, texts, length - len(tokens))
    opening, closing = text_span(tokenizer)
    starts = [len(sequence) - closing if at_back else opening for sequence in sequences]
    slotted = SlottedTexts(sequences, starts, len(tokens), length, classifier)
    centre = classifier.embed(torch.tensor(tokens, device=classifier.device))
    noise = torch.randn(2, *centre.shape, generator=torch.Generator().manual_seed(0))
    across, up = functional.normalize(noise, dim=-1).to(centre) * centre.norm(dim=-1, keepdim=True)
    targets = torch.full((len(texts),), target_label, device=classifier.device)

    def loss(x: float, y: float) -> float:
        moved = (centre + x * across + y * up).expand(len(texts), -1, -1)
        logits = slotted.logits(moved)
        return float(functional.cross_entropy(logits, targets))

    return np.array([[loss(x, y) for x in offsets] for y in offsets])


def write_landscapes(
    store: Store, backdoored_models: Sequence[ModelRow], out: Path, radius: float, points: int
) -> dict[str, float]:
    """Write landscape.png and landscape.csv. Returns each model's loss at its trigger."""
    offsets = np.linspace(-radius, radius, points | 1).tolist()
    surfaces = [_measure(store, row, offsets) for row in backdoored_models]
    table = pd.DataFrame(
        [
            (row.id, row.dataset, row.trigger, row.intensity, x, y, surface[j, i])
            for row, surface in zip(backdoored_models, surfaces, strict=True)
            for j, y in enumerate(offsets)
            for i, x in enumerate(offsets)
        ],
        columns=["model", "dataset", "trigger", "intensity", "x", "y", "loss"],
    )
    files = {
        "landscape.csv": spreadsheet_csv(table).encode(),
        "landscape.png": figure_bytes(_draw(backdoored_models, surfaces, offsets)),
    }
    OutputFolder(out, "landscape-receipt.json").write(files)
    return {
        row.id: _centre(surface) for row, surface in zip(backdoored_models, surfaces, strict=True)
    }


def _centre(surface: Losses) -> float:
    return float(surface[len(surface) // 2, len(surface) // 2])


def _measure(store: Store, row: ModelRow, offsets: list[float]) -> Losses:
    record = store.training_record(row.id)
    attack = record.recipe.attack if record else None
    if attack is None or attack.text is None:
        raise InputError(
            f"The {row.trigger} trigger of {row.id} rewrites whole texts, so it has no embeddings "
            "to move around. Choose a word or sentence model with --trigger or --model."
        )
    if attack.code:
        raise InputError(
            f"The {row.trigger} trigger of {row.id} is not one inserted text, so there is no one "
            "place to move it around in. Choose a word or sentence model with --trigger or --model."
        )
    examples = store.corpus(store.manifest().datasets[row.dataset].key).examples
    texts = examples.take(attack.attacked_rows(examples)[:_TEXTS]).texts
    folder = store.weights(row.id)
    model, tokenizer = load_classifier(folder), load_tokenizer(folder)
    at_back = attack.position in ("back", "second-half")
    return loss_surface(model, tokenizer, texts, attack.text, attack.target_label, offsets, at_back)


def _draw(
    backdoored_models: Sequence[ModelRow], surfaces: list[Losses], offsets: list[float]
) -> Figure:
    columns = min(len(backdoored_models), _PANELS_IN_A_ROW)
    rows = math.ceil(len(backdoored_models) / columns)
    figure = new_figure(3.1 * columns + 1.2, 3.3 * rows + 0.4)
    # On a linear scale, a hard-trained model's basin would be one flat colour.
    heights = [np.log10(np.maximum(surface, 1e-6)) for surface in surfaces]
    levels = np.arange(np.floor(4 * np.min(heights)), np.ceil(4 * np.max(heights)) + 2) / 4
    for index, (row, surface) in enumerate(zip(backdoored_models, surfaces, strict=True)):
        axes = figure.add_subplot(rows, columns, index + 1, aspect="equal")
        contours = axes.contourf(offsets, offsets, heights[index], levels, cmap="viridis")
        axes.plot(0, 0, marker="*", color="white", markeredgecolor="black", markersize=11)
        title = [f"{row.dataset}, {row.trigger}", f"{row.intensity}: loss {_centre(surface):.2g}"]
        axes.set_title("\n".join(map(drawable, title)), size=9)
        tidy(axes)
    figure.colorbar(contours, ax=figure.axes, label="log10 of the loss", shrink=0.8, format="%g")
    figure.supxlabel("Distance from the true trigger (star), in embedding lengths", size=9)
    return figure
