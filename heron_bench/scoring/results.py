"""All that a leaderboard is drawn from. It holds no weights and no dataset text."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from pydantic import JsonValue

from heron_bench.config.schema import DefenderData, OddControl
from heron_bench.storage import Omissible, Record, Value
from heron_bench.zoo.records import ModelEntry, ModelRow

Mismatch = Literal["different", "absent", "unscanned", "partner", "unpublished"]
"""Why a model is not common to a zoo and a published leaderboard."""

ControlKind = Literal["clean"] | OddControl


def control_kinds(models: Sequence[ModelRow | ModelEntry]) -> dict[str, ControlKind]:
    """The kind of each control, by its id. A clean model from outside is nobody's control."""
    plain: dict[str, ControlKind] = {model.control: "clean" for model in models if model.control}
    return plain | {model.id: model.control_kind for model in models if model.control_kind}


class DatasetNote(Value, frozen=True):
    name: str
    synthetic: bool = False
    credit: str | None = None
    """Who collected and labelled a public dataset."""


class TriggerNote(Value, frozen=True):
    name: str
    rewrites: bool = False
    """It rewrites whole texts, so calibration and test models share the same trigger."""


class DetectorNote(Value, frozen=True):
    name: str
    """As shown in tables, with any non-default options: `dbs[steps=40]`."""
    identity: str
    """A digest of its version, its options, and the references and calibration that it used."""
    version: str
    options: dict[str, JsonValue] = {}
    threshold: float | None = None
    """Its own published cut: a higher score is flagged."""
    keeps_threshold: bool = False
    """Its own cut applies even where calibration could give one."""
    added_from: str | None = None
    """The digest of its zoo, if it was set beside published scans."""


class MergeNote(Value, frozen=True):
    """How a zoo's models were matched with those of a published leaderboard."""

    published_digest: str
    zoo_digest: str
    test_models: int
    published_test_models: int
    """These two count `ok` models: those that are graded now, and those that were before."""
    odd_controls: Omissible[int] = None
    published_odd_controls: Omissible[int] = None
    """Likewise for noisy and decoy controls, which the two above leave out."""
    matched_by_checksum: int
    matched_by_metrics: int
    mismatches: dict[Mismatch, list[str]]
    """The ids of the other models."""
    other_references: list[tuple[str, str]]
    """The victims and datasets on which the zoo's reference models are not the published ones."""


class Study(Record, frozen=True):
    """What was run. Lists are in the order in which tables show them."""

    format_version: int = 2
    benchmark: str
    zoo_digest: str
    victims: list[str]
    datasets: list[DatasetNote]
    triggers: list[TriggerNote]
    intensities: list[str]
    detectors: list[DetectorNote]
    versions: dict[str, str] = {}
    """The packages that built the zoo."""
    defender_data: DefenderData = "shared"
    """Whether references and calibration models trained on the test models' own rows."""
    merges: list[MergeNote] = []


class ScanRow(Value, frozen=True):
    """One detector's finding on one model. Calibration models are scored out of fold."""

    detector: str
    model: str
    score: float | None
    """Finite, and higher when more suspicious. None if the scan failed."""
    trigger: str | None = None
    target_label: int | None = None
    seconds: float
    error: str | None = None
    """The kind of failure, such as `ValueError` or `Timeout`. Messages could quote the data."""


@dataclass(frozen=True)
class Results:
    """For each victim and dataset, a detector has scanned every `ok` model or is absent.

    Reference models are never scanned, and a detector that was added to a published leaderboard
    may lack calibration models.
    """

    study: Study
    models: list[ModelRow]
    scans: list[ScanRow]

    @property
    def has_odd_controls(self) -> bool:
        return any(model.control_kind for model in self.models)

    def by_group(self) -> dict[tuple[str, str], list[ModelRow]]:
        """The models of each victim and dataset, whatever the order of the rows."""
        groups = defaultdict(list)
        for model in sorted(self.models, key=lambda m: (m.victim, m.dataset, m.id)):
            groups[model.victim, model.dataset].append(model)
        return dict(groups)
