"""A benchmark's triggers, checked against each dataset and made ready to draw attacks from."""

from collections import defaultdict
from collections.abc import Sequence

from heron_bench import registry
from heron_bench.attacks.drawing import AttackDrawer, Family
from heron_bench.attacks.own import Phrases, Rewriter, load_trigger
from heron_bench.config.document import Place
from heron_bench.config.loading import BenchmarkFile
from heron_bench.config.schema import Benchmark, TriggerSpec
from heron_bench.data.corpus import Corpus
from heron_bench.seeds import digest
from heron_bench.zoo.samples import SMALLEST_SHARE, Parts, Sample
from heron_bench.zoo.store import DATASETS, MANIFEST, Zoo
from heron_bench.zoo.victims import Victim


class Triggers:
    """Each step finds its mistakes as early as it can: before data is read or victims fetched."""

    def __init__(self, source: BenchmarkFile, zoo: Zoo) -> None:
        self._source, self._benchmark, self._zoo = source, source.benchmark, zoo
        self._own: dict[str, Phrases | Rewriter] = {}
        self._fewest_rows: dict[str, int] = {}
        # By dataset, and by victim where that matters.
        self._drawers: dict[tuple[str, Victim | None], dict[str, AttackDrawer]] = defaultdict(dict)
        for spec in self._benchmark.triggers:
            if not spec.is_builtin:
                with source.blaming(self._place(spec)):
                    self._own[spec.name] = load_trigger(spec, source.folder)

    @property
    def families(self) -> dict[str, str]:
        return {spec.name: spec.family for spec in self._benchmark.triggers} | {
            name: registry.OWN_REWRITE if isinstance(own, Rewriter) else registry.OWN_PHRASES
            for name, own in self._own.items()
        }

    def meet(self, dataset: str, corpus: Corpus) -> None:
        """Prepare the triggers that are the same for every victim."""
        for spec in self._benchmark.triggers:
            if not isinstance(own := self._own.get(spec.name), Rewriter):
                family = Family(f"{own.name}@{own.version}", own.pool) if own else None
                self._drawers[dataset, None][spec.name] = self._drawer(
                    spec, dataset, corpus, family
                )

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
                    from heron_bench.zoo.rewriting import rewrite_corpus  # It imports torch.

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
        manifest = self._zoo.get(MANIFEST)
        entry = manifest.datasets.get(dataset) if manifest else None
        stored = self._zoo.get(DATASETS, entry.key) if entry else None
        return stored if stored and stored.digest == corpus.digest else corpus

    def _drawer(
        self, spec: TriggerSpec, dataset: str, corpus: Corpus, own: Family | None
    ) -> AttackDrawer:
        benchmark, prefix = self._benchmark, f"On {dataset}: "
        separate = benchmark.defender_data == "separate"
        pinned = [trigger.text for trigger in benchmark.triggers if trigger.text]
        with self._source.blaming(self._place(spec), prefix):
            drawer = AttackDrawer(spec, corpus, benchmark.seed, pinned, own, separate)
        if dataset not in self._fewest_rows:
            smallest = Sample(part="defender", share=SMALLEST_SHARE)
            rows = Parts(corpus.train).size(smallest) if separate else len(corpus.train)
            self._fewest_rows[dataset] = rows
        for place, rates in _poison_rates(benchmark, spec).items():
            with self._source.blaming(place, prefix):
                drawer.check_rate(min(rates), self._fewest_rows[dataset])
                drawer.check_rate(max(rates), self._fewest_rows[dataset])
        return drawer

    def _place(self, spec: TriggerSpec) -> Place:
        return "triggers", self._benchmark.triggers.index(spec)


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
