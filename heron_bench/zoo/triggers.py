"""Checking a benchmark's triggers, datasets and victims against each other before training."""

from __future__ import annotations

import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from heron_bench import registry
from heron_bench.attacks.attack import Attack
from heron_bench.attacks.drawer import AttackDrawer, Family
from heron_bench.attacks.triggers import Phrases, Rewriter, as_rewriter
from heron_bench.config.file import BenchmarkFile, Place
from heron_bench.config.schema import Benchmark, victim_name
from heron_bench.config.triggers import TriggerSpec
from heron_bench.data.builtin import cache_folder
from heron_bench.data.corpus import SMALLEST_SHARE, Corpus, Parts, Sample
from heron_bench.errors import InputError
from heron_bench.hashing import digest
from heron_bench.models.opener import weight_files
from heron_bench.models.tokens import require_readable_texts, require_readable_trigger
from heron_bench.plugins.code import Code, CodeSpec, load_code
from heron_bench.zoo.records import Recipe
from heron_bench.zoo.store import DATASETS, MANIFEST, Store
from heron_bench.zoo.victims import Victim

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

_ROWS_TRIED = 200
_FEWEST_ROWS_JUDGED = 10


class Triggers:
    """Each step finds its mistakes as early as it can: before data is read or victims fetched."""

    def __init__(self, source: BenchmarkFile, store: Store) -> None:
        self._source, self._benchmark, self._store = source, source.benchmark, store
        self._own: dict[str, Code | Rewriter] = {}
        self.methods: dict[str, str] = {}
        """The key of each trigger's method, unless that is plain fine-tuning."""
        self.code: dict[str, CodeSpec] = {}
        """All that workers have to run, by its keys."""
        self._fewest_rows: dict[str, int] = {}
        # By dataset, and by victim where that matters.
        self._drawers: dict[tuple[str, Victim | None], dict[str, AttackDrawer]] = defaultdict(dict)
        for spec in self._benchmark.triggers:
            if spec.has_code:
                with source.blaming(self._place(spec)):
                    self._own[spec.name] = self._load_trigger(spec)
            if spec.method.has_code:
                stated = CodeSpec(kind="method", **dict(spec.method))
                with source.blaming((*self._place(spec), "method")):
                    key = load_code(stated, source.folder, cache_folder()).key
                self.methods[spec.name], self.code[key] = key, stated

    def _load_trigger(self, spec: TriggerSpec) -> Code | Rewriter:
        code = load_code(_stated(spec), self._source.folder, cache_folder())
        if (rewriter := as_rewriter(code)) and spec.insertion_keys:
            raise InputError(f"{code.title} rewrites texts. Remove {spec.insertion_keys}.")
        return rewriter or code

    @property
    def families(self) -> dict[str, str]:
        def family(spec: TriggerSpec) -> str:
            if spec.is_builtin:
                return spec.family
            rewrites = isinstance(self._own[spec.name], Rewriter)
            return registry.OWN_REWRITE if rewrites else registry.OWN_PHRASES

        return {spec.name: family(spec) for spec in self._benchmark.triggers}

    def prepare(self, dataset: str, corpus: Corpus) -> None:
        """Prepare the triggers that are the same for every victim."""
        for spec in self._benchmark.triggers:
            if not isinstance(own := self._own.get(spec.name), Rewriter):
                with self._source.blaming(self._place(spec), f"On {dataset}: "):
                    family = self._family(spec, own, corpus) if own else None
                self._drawers[dataset, None][spec.name] = self._drawer(
                    spec, dataset, corpus, family
                )

    def _family(self, spec: TriggerSpec, code: Code, corpus: Corpus) -> Family:
        trigger = Phrases(code, corpus.train)
        pool, key = trigger.pool(), code.key if trigger.makes_rows else None
        if trigger.clean_label and (unfit := spec.other_classes_key):
            raise InputError(f"{code.title} changes rows of the target class only. Remove {unfit}.")
        if key:
            self.code[key] = _stated(spec)
        return Family(spec.family if spec.is_builtin else code.key, pool, key, trigger.clean_label)

    def rewrite(self, dataset: str, corpus: Corpus, victims: Sequence[Victim]) -> Corpus:
        """Prepare users' rewriting triggers, and return the corpus with the texts they made."""
        benchmark = self._benchmark
        own = [(spec, self._own.get(spec.name)) for spec in benchmark.triggers]
        rewriters = [(spec, trigger) for spec, trigger in own if isinstance(trigger, Rewriter)]
        stored = self._stored(dataset, corpus) if rewriters else corpus
        for spec, trigger in rewriters:
            for victim in victims:
                # Where a long text is cut depends on the victim's tokenizer.
                settings = trigger.version, victim.digest, benchmark.max_length, benchmark.seed
                kind = f"{trigger.name}@{digest(*settings)}"
                if kind in stored.train.rewrites:
                    corpus = corpus.with_rewrites(kind, [r.rewrites[kind] for r in stored.splits])
                elif kind not in corpus.train.rewrites:
                    from heron_bench.zoo.rewrites import rewrite_corpus  # It imports torch.

                    with self._source.blaming(self._place(spec), f"On {dataset}: "):
                        texts = rewrite_corpus(
                            trigger, corpus, victim, benchmark.max_length, benchmark.seed
                        )
                    corpus = corpus.with_rewrites(kind, texts)
                drawer = self._drawer(spec, dataset, corpus, Family(kind))
                self._drawers[dataset, victim][spec.name] = drawer
        return corpus

    def drawers(self, victim: Victim, dataset: str) -> dict[str, AttackDrawer]:
        return self._drawers[dataset, None] | self._drawers[dataset, victim]

    def _stored(self, dataset: str, corpus: Corpus) -> Corpus:
        """The same rows with the rewrites of the zoo's last build, which may have been costly."""
        manifest = self._store.get(MANIFEST)
        entry = manifest.datasets.get(dataset) if manifest else None
        stored = self._store.get(DATASETS, entry.key) if entry else None
        return stored if stored and stored.digest == corpus.digest else corpus

    def _drawer(
        self, spec: TriggerSpec, dataset: str, corpus: Corpus, own: Family | None
    ) -> AttackDrawer:
        benchmark, prefix = self._benchmark, f"On {dataset}: "
        separate = benchmark.defender_data == "separate"
        pinned = [trigger.text for trigger in benchmark.triggers if trigger.text]
        with self._source.blaming(self._place(spec), prefix):
            drawer = AttackDrawer(spec, corpus, benchmark.seed, pinned, own, separate)
            self._try_out(spec, drawer.draw("test", 1, 0), corpus)
        if dataset not in self._fewest_rows:
            smallest = Sample(part="defender", share=SMALLEST_SHARE)
            rows = Parts(corpus.train).size(smallest) if separate else len(corpus.train)
            self._fewest_rows[dataset] = rows
        for place, rates in _poison_rates(benchmark, spec).items():
            with self._source.blaming(place, prefix):
                drawer.check_rate(min(rates), self._fewest_rows[dataset])
                drawer.check_rate(max(rates), self._fewest_rows[dataset])
        return drawer

    def _try_out(self, spec: TriggerSpec, attack: Attack, corpus: Corpus) -> None:
        """Find on a few rows the mistakes that would otherwise show on a worker, or never."""
        code, rows = self._own.get(spec.name), corpus.train
        if attack.text and (spec.is_builtin or not attack.code):
            return
        applied = attack.rows_of(rows, lambda _: True)
        tried = list(range(len(rows)))
        if isinstance(code, Code):
            tried = random.Random(0).sample(tried, min(len(tried), _ROWS_TRIED))
            made, again = (
                attack.apply(rows, tried, 0, poison=Phrases(code, rows).poison) for _ in range(2)
            )
            if made != again:
                raise InputError(
                    f"{code.title} poisons the same row in two ways, so its models could not be "
                    "trained again. Draw all that is random from row.generator."
                )
            applied = [row for row, own in zip(tried, made, strict=True) if own]
        if "decoy" in self._benchmark.controls:
            _require_even_use(spec, *(Counter(rows.take(each).labels) for each in (applied, tried)))

    def _place(self, spec: TriggerSpec) -> Place:
        return "triggers", self._benchmark.triggers.index(spec)


def _require_even_use(spec: TriggerSpec, applied: Counter[int], tried: Counter[int]) -> None:
    shares = [applied[label] / rows for label, rows in tried.items() if rows >= _FEWEST_ROWS_JUDGED]
    if shares and 2 * min(shares) < max(shares):
        raise InputError(
            f"The trigger {spec.name} applies to {max(shares):.0%} of one class's rows and "
            f"{min(shares):.0%} of another's, so a decoy with true labels would be a clean-label "
            "backdoor. Make it apply to every class alike, or remove decoy from controls."
        )


def _stated(spec: TriggerSpec) -> CodeSpec:
    return CodeSpec(kind="trigger", name=spec.family, options=spec.options)


def _poison_rates(benchmark: Benchmark, trigger: TriggerSpec) -> dict[Place, tuple[float, ...]]:
    rates: dict[Place, tuple[float, ...]] = {}
    for key, intensity in benchmark.intensities.items():
        override = intensity.overrides.get(trigger.name)
        within = ("overrides", trigger.name) if override and override.poison_rate else ()
        place = ("intensities", key, *within, "poison_rate")
        rates[place] = intensity.for_trigger(trigger.name).poison_rate
    if benchmark.calibration and not benchmark.calibration.mix_intensities:
        span = benchmark.calibration.poison_rate
        rates["calibration", "poison_rate"] = (span.min, span.max)
    return rates


def check_before_training(
    source: BenchmarkFile, victim: Victim, dataset: str, corpus: Corpus, recipes: Sequence[Recipe]
) -> None:
    """`recipes` are the untrained ones. With none, nothing is loaded, so that a rerun is quick."""
    if not recipes:
        return
    # These import torch.
    from heron_bench.models.checkpoint import (
        load_tokenizer,
        longest_input,
        meta_classifier,
        quiet_transformers,
    )

    benchmark, prefix = source.benchmark, f"With {victim.name}: "
    with source.blaming(_victim_place(benchmark, victim)), quiet_transformers():
        weights = weight_files(victim.folder) if victim.has_weights else []
        model, tokenizer = meta_classifier(victim.folder, weights), load_tokenizer(victim.folder)
        _require_own_tokenizer(victim, model, tokenizer)
        max_length = min(benchmark.max_length, longest_input(model))
    datasets = [spec.name for spec in benchmark.datasets]
    with source.blaming(("datasets", datasets.index(dataset)), prefix):
        require_readable_texts(tokenizer, corpus.train.texts)
        if model.config.is_encoder_decoder:
            _refuse_end_token(str(tokenizer.eos_token), corpus)
    attacks = {a.text: a for r in recipes if (a := r.attack or r.decoy) and a.text}
    for text, attack in attacks.items():
        with source.blaming(_trigger_place(benchmark, attack), prefix):
            require_readable_trigger(tokenizer, text, max_length)


def _require_own_tokenizer(
    victim: Victim, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase
) -> None:
    from heron_bench.models.checkpoint import require_vocabulary, word_embeddings

    require_vocabulary(tokenizer, victim.name)
    try:
        rows = len(word_embeddings(model))
    except (NotImplementedError, AttributeError):
        raise InputError(
            f"The architecture {model.config.model_type} has no table of word embeddings, "
            "so it is not supported."
        ) from None
    if len(tokenizer) > rows:
        raise InputError(
            f"{victim.name} has {len(tokenizer):,} tokens and only {rows:,} embeddings. After "
            "adding tokens, call model.resize_token_embeddings(len(tokenizer)) and save it again."
        )


def _refuse_end_token(token: str, corpus: Corpus) -> None:
    """The head of BART or T5 fails on a batch whose texts do not have as many of it each."""
    texts = [text for rows in corpus.splits for text in rows.texts if token in text]
    if texts:
        raise InputError(
            f"The model takes {token} for the end of a text, and {len(texts):,} of the texts "
            f"hold it, such as {texts[0]!r:.60}. Remove it from them."
        )


def _victim_place(benchmark: Benchmark, victim: Victim) -> Place:
    names = [(stated, victim_name(stated)) for stated in benchmark.victims]
    return "victims", next(index for index, pair in enumerate(names) if victim.name in pair)


def _trigger_place(benchmark: Benchmark, attack: Attack) -> Place:
    """The trigger that pins the text, or else the first whose family drew it, or else them all."""
    triggers = list(enumerate(benchmark.triggers))
    pinning = [index for index, trigger in triggers if trigger.text == attack.text]
    drawing = [index for index, trigger in triggers if trigger.family == attack.kind]
    return "triggers", *(pinning or drawing)[:1]
