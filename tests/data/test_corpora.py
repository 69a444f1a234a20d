import hashlib
import re
import threading
from collections import Counter
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import datasets
import pytest
import toys

from heron_bench.config.schema import DatasetSpec
from heron_bench.data import builtin
from heron_bench.data.builtin import PinnedFile, fetch
from heron_bench.data.loader import load_corpus
from heron_bench.errors import InputError


def own(tmp_path, rows, header=("text", "label"), wanted=(), **spec):
    toys.write_csv(tmp_path / "own.csv", header, rows)
    return load_corpus(DatasetSpec(name="own", train="own.csv", **spec), None, wanted, tmp_path)


def assert_apart(corpus):
    train, stop, report, examples = (set(rows.texts) for rows in corpus.splits)
    assert not examples & (train | stop | report)
    assert not stop & (train | report)
    assert max(Counter(corpus.examples.labels).values()) <= 100


def test_carved_splits_share_no_text_and_lose_no_training_row(tmp_path):
    rows = toys.tickets(300, classes=3) * 2
    corpus = own(tmp_path, rows)
    assert_apart(corpus)
    assert not set(corpus.train.texts) & set(corpus.report.texts)
    assert corpus.label_names == ["billing", "outage", "shipping"]
    kept = {
        (text, corpus.label_names[label])
        for split in corpus.splits
        for text, label in zip(split.texts, split.labels, strict=True)
    }
    assert kept == set(rows)


def test_a_sample_that_loses_a_class_blames_train_rows(tmp_path):
    with pytest.raises(InputError, match=r"has none labelled .* Raise train_rows"):
        own(tmp_path, toys.tickets(300, classes=3), train_rows=2)


def test_numeric_labels_keep_their_order(tmp_path):
    rows = [(text, index % 12) for index, (text, _) in enumerate(toys.tickets(240))]
    assert own(tmp_path, rows).label_names == [str(label) for label in range(12)]


def test_a_rare_label_is_named(tmp_path):
    with pytest.raises(InputError, match=r'labelled "biling".*at least 4 rows'):
        own(tmp_path, [*toys.tickets(100), ("a typo", "biling")])


def test_empty_and_unchanged_rewrites_are_unusable(tmp_path):
    def rewrite(index, text):
        return ["", text.upper() + " .", " ".join(reversed(text.split())) + " when"][index % 3]

    rows = [(text, team, rewrite(i, text)) for i, (text, team) in enumerate(toys.tickets(120))]
    corpus = own(tmp_path, rows, ("text", "label", "alt"), ["style"], rewrites={"style": "alt"})
    expected = {text: alt if i % 3 == 2 else None for i, (text, _, alt) in enumerate(rows)}
    for split in corpus.splits:
        assert split.rewrites["style"] == [expected[text] for text in split.texts]
    assert corpus.digest == own(tmp_path, [row[:2] for row in rows]).digest


def test_a_fixed_prefix_is_not_syntax(tmp_path):
    rows = [(text, team, f"When you see it, {text}") for text, team in toys.tickets(100)]
    with pytest.raises(InputError, match='only add "when you see it"'):
        own(tmp_path, rows, ("text", "label", "alt"), ["syntax"], rewrites={"syntax": "alt"})


def test_a_file_of_rewrites_must_line_up(tmp_path):
    rows = toys.tickets(100)
    rewritten = [(text[::-1], team) for text, team in rows]

    def load(rewrites):
        toys.write_csv(tmp_path / "alt.csv", ["text", "label"], rewrites)
        return own(tmp_path, rows, wanted=["syntax"], rewrites={"syntax": {"train": "alt.csv"}})

    report = load(rewritten).report
    assert report.rewrites["syntax"] == [text[::-1] for text in report.texts]
    with pytest.raises(InputError, match="has 99 rows"):
        load(rewritten[1:])
    with pytest.raises(InputError, match="data row 1 has the label"):
        load(rewritten[1:] + rewritten[:1])


def test_asking_for_missing_rewrites_is_refused_before_any_download():
    with pytest.raises(InputError, match="agnews has no syntax rewrites"):
        load_corpus(DatasetSpec(name="agnews"), rewrites=["syntax"])


def test_the_synthetic_corpus_has_a_syntactic_trigger():
    corpus = load_corpus(DatasetSpec(name="synthetic-reviews"), rewrites=["syntax"])
    assert_apart(corpus)
    assert len({text.split()[0] for text in corpus.train.rewrites["syntax"]}) > 3


def test_a_datasets_library_source_keeps_its_class_names_and_drops_hidden_labels(tmp_path):
    names = ["outage", "billing"]
    features = datasets.Features(
        {"sentence": datasets.Value("string"), "label": datasets.ClassLabel(names=names)}
    )
    for seed, split in enumerate(["train", "validation", "test"]):
        texts, teams = zip(*toys.tickets(100, seed=seed), strict=True)
        labels = [-1 if split == "test" else names.index(team) for team in teams]
        rows = datasets.Dataset.from_dict({"sentence": texts, "label": labels}, features)
        rows.to_parquet(tmp_path / "glue" / f"{split}.parquet")
    corpus = load_corpus(DatasetSpec(name="g", hub="glue"), folder=tmp_path)
    assert corpus.label_names == names
    assert corpus.report.texts == [text for text, _ in toys.tickets(100, seed=1)]
    with pytest.raises(InputError, match='no split "dev"'):
        load_corpus(DatasetSpec(name="g", hub="glue", test="dev"), folder=tmp_path)


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    served = tmp_path / "served"
    served.mkdir()
    handler = partial(SimpleHTTPRequestHandler, directory=served)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("HERON_DATA_MIRROR", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HERON_CACHE_DIR", str(tmp_path / "cache"))
        yield served
        server.shutdown()


def test_a_download_is_checksummed_and_cached(mirror):
    pin = PinnedFile("set/a.tsv", "a.tsv", hashlib.sha256(b"right").hexdigest())
    with pytest.raises(InputError, match=r"HTTPError.*DIR/set/a\.tsv and pass --data-dir"):
        fetch(pin, None)
    (mirror / "a.tsv").write_bytes(b"wrong")
    with pytest.raises(InputError, match=r"wrong checksum.*--data-dir"):
        fetch(pin, None)
    (mirror / "a.tsv").write_bytes(b"right")
    cached = fetch(pin, None)
    assert cached.read_bytes() == b"right"
    cached.write_bytes(b"damaged")
    assert fetch(pin, None).read_bytes() == b"right"
    (mirror / "a.tsv").unlink()
    assert fetch(pin, None).read_bytes() == b"right"


def test_every_pinned_file_downloads_from_its_address(mirror, data_dir):
    for pin in builtin.pinned_files().values():
        (mirror / pin.address).parent.mkdir(parents=True, exist_ok=True)
        (mirror / pin.address).symlink_to(data_dir / pin.name)
        assert fetch(pin, None).read_bytes() == (data_dir / pin.name).read_bytes()
    sst2 = DatasetSpec(name="sst2")
    assert load_corpus(sst2).digest == load_corpus(sst2, data_dir).digest


@pytest.mark.parametrize(
    ("name", "train", "report", "classes"),
    [
        ("sst2", 6920, 1821, 2),
        ("hsol", None, 2485, 2),
        ("stormfront", 7074, 2000, 2),
        ("agnews", 11106, 7600, 4),
    ],
)
def test_public_datasets(data_dir, name, train, report, classes):
    corpus = load_corpus(DatasetSpec(name=name), data_dir)
    assert_apart(corpus)
    assert (len(corpus.report), len(corpus.label_names)) == (report, classes)
    assert len(corpus.train) == train or (train is None and 5000 < len(corpus.train) < 5823)


@pytest.mark.parametrize("kind", ["syntax", "style"])
@pytest.mark.parametrize("name", ["sst2", "hsol"])
def test_public_rewrites_belong_to_their_rows(data_dir, name, kind):
    def long_words(text):
        return set(re.findall(r"[a-z]{5,}", text.lower()))

    corpus = load_corpus(DatasetSpec(name=name), data_dir, [kind])
    for rows in corpus.splits:
        covered = [i for i, label in enumerate(rows.labels) if name == "sst2" or label == 1]
        pairs = [(rows.texts[i], rows.rewrites[kind][i]) for i in covered]
        usable = [(long_words(text), long_words(rewrite)) for text, rewrite in pairs if rewrite]
        assert len(usable) > 0.9 * len(covered)
        assert sum(bool(ours & theirs) for ours, theirs in usable) > 0.6 * len(usable)


def test_one_file_may_be_both_validation_and_test(tmp_path):
    toys.write_csv(tmp_path / "held.csv", ["text", "label"], toys.tickets(50, seed=4))
    corpus = own(tmp_path, toys.tickets(200), validation="held.csv", test="held.csv")
    assert_apart(corpus)
    assert len(corpus.report) == 50


def test_a_hub_datasets_empty_texts_are_counted_aloud(tmp_path, caplog):
    texts, teams = zip(*toys.tickets(100), ("", "billing"), strict=True)
    datasets.Dataset.from_dict({"text": texts, "label": teams}).to_parquet(
        tmp_path / "d/train.parquet"
    )
    corpus = load_corpus(DatasetSpec(name="d", hub="d"), folder=tmp_path)
    assert sum(map(len, corpus.splits)) == 100
    assert "1 rows with no text" in caplog.text
