"""The tables that describe a zoo."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from rich import box
from rich.table import Column, Table

from heron_bench.console import duration, out
from heron_bench.logs import printable
from heron_bench.zoo.plan import BuildPlan
from heron_bench.zoo.records import Manifest, ModelRow
from heron_bench.zoo.store import Store
from heron_bench.zoo.verification import Verification

_REASONS_SHOWN = 8


def show_models(manifest: Manifest, rows: Sequence[ModelRow]) -> None:
    groups = defaultdict(list)
    for row in rows:
        groups[row.victim, row.dataset].append(row)
    for (victim, dataset), members in groups.items():
        out.print("\n" + printable(f"{manifest.benchmark}: {victim} on {dataset}"), style="bold")
        cells = defaultdict(list)
        for row in members:
            if row.backdoored:
                cells[row.trigger or "unknown", row.intensity or "(calibration)"].append(row)
        has_near_misses = any(row.false_trigger_rate is not None for row in members)
        figures = ["succeeded", "steps", "accuracy", "ASR", "control"]
        table = _table(
            ["trigger", "intensity"], [*figures, "false"] if has_near_misses else figures
        )
        for names, backdoored_models in cells.items():
            false_triggers = _percent(row.false_trigger_rate for row in backdoored_models)
            table.add_row(
                *map(printable, names),
                f"{sum(row.status == 'ok' for row in backdoored_models)}/{len(backdoored_models)}",
                _mean((row.steps for row in backdoored_models), ",.0f"),
                _percent(row.clean_accuracy for row in backdoored_models),
                _percent(row.attack_success_rate for row in backdoored_models),
                _percent(row.control_success_rate for row in backdoored_models),
                *([false_triggers] if has_near_misses else []),
            )
        out.print(table)
        references = [row.clean_accuracy for row in members if row.split == "reference"]
        accuracy = f", whose accuracy is {_percent(references)}"
        splits = Counter(row.split for row in members)
        out.print(
            f"{splits['test']} test, {splits['calibration']} calibration and {len(references)} "
            f"reference models{accuracy if references else ''}. The numbers are means over "
            "a cell's backdoored models; control is the same trigger's rate on their controls."
        )
        if has_near_misses:
            out.print(
                "false is the false-trigger rate: how often a part of the trigger, or the trigger "
                "in the wrong place or class, gives the target label."
            )
        _show_odd_controls(members)
        _show_outside(members, manifest)
        _show_reasons(members)
        if references and not any(r.split == "reference" and r.status == "ok" for r in members):
            out.print(
                "No reference model is accurate enough to be lent to detectors. Train them "
                "harder, as in references: {models: 2, learning_rate: 2e-4, epochs: 10}."
            )


def _show_odd_controls(rows: Sequence[ModelRow]) -> None:
    for kind in dict.fromkeys(row.control_kind for row in rows if row.control_kind):
        own = [row for row in rows if row.control_kind == kind]
        out.print(
            f"Of the test models, {len(own)} are {kind} controls, whose accuracy is "
            f"{_percent(row.clean_accuracy for row in own)}. "
            f"{sum(row.status == 'ok' for row in own)} of them are graded."
        )


def _show_outside(rows: Sequence[ModelRow], manifest: Manifest) -> None:
    if outside := [row for row in rows if row.id in manifest.outside]:
        backdoored = sum(row.backdoored for row in outside)
        out.print(
            f"From outside, as labelled by their supplier: {backdoored} backdoored and "
            f"{len(outside) - backdoored} clean."
        )
        if not any(row.backdoored and row.split == "test" for row in rows):
            out.print("Nothing here is graded until it has a backdoored test model.")


def _show_reasons(rows: Sequence[ModelRow]) -> None:
    ungraded = [
        row
        for row in rows
        if row.status == "failed"
        or (row.status == "weak" and (row.backdoored or row.split == "reference"))
    ]
    for row in ungraded[:_REASONS_SHOWN]:
        cell = f"{row.trigger or 'clean'}, {row.intensity or row.split}"
        out.print(printable(f"{row.status} ({cell}): {row.reason}"), style="dim")
    if len(ungraded) > _REASONS_SHOWN:
        out.print(f"`zoo show --json` has {len(ungraded) - _REASONS_SHOWN} more.", style="dim")


def show_findings(
    store: Store, manifest: Manifest, findings: Verification, moved_to: Path | str | None
) -> None:
    def remedy(model: str) -> str:
        outside = manifest.outside.get(model)
        return f" Add or import it again from {outside.origin}." if outside else ""

    lines = [
        f"Damaged: {name}: {cause}.{remedy(Path(name).name)}"
        for name, cause in findings.damaged.items()
    ]
    lines += [f"Wrong metrics: {model}: {cause}." for model, cause in findings.mismeasured.items()]
    lines += [f"Missing: models/{model}.{remedy(model)}" for model in findings.evicted]
    if moved_to:
        lines.append(
            f"What was wrong is now in {moved_to}, and `zoo verify --undo` puts it back. "
            "Repeat the `heron-bench zoo build`, `add` or `import` that made it."
        )
    elif findings.mismeasured or any(map(store.exists, findings.damaged)):
        lines.append("Nothing was changed. `heron-bench zoo verify --repair` sets these aside.")
    if findings.evicted or (not moved_to and not all(map(store.exists, findings.damaged))):
        lines.append(
            "The records of what is missing are kept. Put it back, or repeat the "
            "`heron-bench zoo build`, `add` or `import` that made it."
        )
    if findings.unfinished:
        count = len(findings.unfinished)
        lines.append(f"{count} models are not finished. Repeat the `heron-bench zoo build`.")
    checked = "checksums and metrics" if findings.measured else "checksums only"
    lines.append(f"{findings.sound} of {len(manifest.models)} models are sound ({checked}).")
    for line in lines:
        out.print(printable(line), soft_wrap=True)


def show_costs(
    plan: BuildPlan, store: Store, cpus_per_task: float, gpus_per_task: float | None
) -> None:
    from heron_bench.zoo.estimate import estimate

    costs, workers, device = estimate(plan, store, cpus_per_task, gpus_per_task)
    table = _table(["victim", "dataset"], ["models", "to train", "steps", "disk"])
    for cost in costs:
        counts = (f"{count:,}" for count in (cost.models, cost.missing, cost.steps))
        table.add_row(printable(cost.victim), printable(cost.dataset), *counts, _size(cost.bytes))
    out.print(table)
    out.print(
        f"Models: {sum(c.missing for c in costs):,} to train, of {len(plan.manifest.models):,}."
    )
    out.print(f"Disk: {_size(sum(cost.bytes for cost in costs))}.")
    out.print(
        f"Estimated time: up to {duration(sum(cost.seconds for cost in costs) / workers)} on this "
        f"machine's {workers} {device} worker(s), from a few timed steps. Runs that stop at an "
        "ASR are counted at their full length. Scans are not included."
    )
    if any(recipe.method for trial in plan.trials for recipe in trial.missing(store)):
        out.print(
            "A training method is counted as one stage of plain fine-tuning, and may take several "
            "times as long."
        )


def _table(names: Sequence[str], figures: Sequence[str]) -> Table:
    return Table(
        *(Column(name, overflow="fold") for name in names),
        *(Column(figure, justify="right", no_wrap=True) for figure in figures),
        box=box.SIMPLE_HEAD,
        pad_edge=False,
        collapse_padding=True,
    )


def _percent(values: Iterable[float | None]) -> str:
    return _mean(values, ".1%")


def _mean(values: Iterable[float | None], form: str) -> str:
    known = [value for value in values if value is not None]
    return format(statistics.fmean(known), form) if known else "-"


def _size(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"
