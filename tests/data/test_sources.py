"""A benchmark's own datasets: their splits, and the failures of the hub and its cache."""

import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import Mock

import datasets
import pytest
import toys
from huggingface_hub.errors import GatedRepoError

from heron_bench.config.schema import DatasetSpec
from heron_bench.data.loader import load_corpus
from heron_bench.errors import InputError

NAMED = datasets.ClassLabel(names=["bad", "good"])
PLAIN = datasets.Value("int64")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return tmp_path / "cache"


def rows(labels, count=200, seed=0):
    texts = [text for text, _ in toys.tickets(count, seed=seed)]
    return [(text, labels[row % len(labels)]) for row, text in enumerate(texts)]


def from_files(folder, **splits):
    for split, content in splits.items():
        toys.write_csv(folder / f"{split}.csv", ["text", "label"], content)
    files = {split: f"{split}.csv" for split in splits}
    return load_corpus(DatasetSpec(name="d", **files), folder=folder)


def write_hub(folder, label=NAMED, **splits):
    features = datasets.Features(text=datasets.Value("string"), label=label)
    for split, content in splits.items():
        columns = dict(zip(features, zip(*content, strict=True), strict=True))
        datasets.Dataset.from_dict(columns, features).to_parquet(folder / f"d/{split}.parquet")


def from_hub(folder, **spec):
    return load_corpus(DatasetSpec(name="d", hub="d", **spec), folder=folder)


def test_a_hub_datasets_unlabelled_rows_are_left_out_and_counted(tmp_path, caplog):
    content = rows([0, 1, 0, 1, -1])
    write_hub(tmp_path, train=content)
    corpus = from_hub(tmp_path)
    assert corpus.label_names == ["bad", "good"]
    kept = {row for split in corpus.splits for row in zip(split.texts, split.labels, strict=True)}
    assert kept == {row for row in content if row[1] != -1}
    assert "d (train) has 40 rows labelled -1" in caplog.text


@pytest.mark.parametrize("classes", [[-1, 1], [-1, 0, 1]])
def test_minus_one_may_be_a_true_class(tmp_path, classes):
    splits = {"train": rows(classes), "test": rows(classes, 60, seed=1)}
    write_hub(tmp_path, PLAIN, **splits)
    corpus = from_files(tmp_path, **splits)
    assert corpus.label_names == list(map(str, classes))
    assert from_hub(tmp_path) == corpus


def test_a_split_with_hidden_labels_is_named(tmp_path):
    splits = {"train": rows([0, 1]), "test": rows([-1], seed=1)}
    with pytest.raises(InputError, match=r"test\.csv has hidden labels.*remove `test:`"):
        from_files(tmp_path, **splits)
    write_hub(tmp_path, **splits)
    with pytest.raises(InputError, match=r"d \(test\) has hidden labels.*remove `test:`"):
        from_hub(tmp_path, test="test")


def test_a_label_that_training_lacks_is_named_with_its_file(tmp_path):
    with pytest.raises(InputError, match=r'test\.csv has the label "2", and .*train\.csv does not'):
        from_files(tmp_path, train=rows([0, 1]), test=rows([1, 2], seed=1))


def test_a_plus_sign_in_one_split_makes_no_class_of_its_own(tmp_path):
    corpus = from_files(tmp_path, train=rows(["-1", "+1"]), test=rows([-1, 1], seed=1))
    assert corpus.label_names == ["-1", "1"]


@pytest.mark.parametrize("split", ["validation", "test"])
def test_the_training_rows_cannot_be_another_split_too(tmp_path, split):
    message = f"is given as {split}, and has the same texts as train.*remove `{split}:`"
    toys.write_csv(tmp_path / "all.csv", ["text", "label"], rows([0, 1]))
    with pytest.raises(InputError, match=message):
        load_corpus(DatasetSpec(name="d", train="all.csv", **{split: "all.csv"}), folder=tmp_path)
    write_hub(tmp_path, train=rows([0, 1]))
    with pytest.raises(InputError, match=message):
        from_hub(tmp_path, **{split: "train"})


@pytest.mark.parametrize("pattern", ["*.arrow", "dataset_info.json"])
@pytest.mark.parametrize("share", [0, 0.5])
def test_a_truncated_cache_is_filled_again(tmp_path, cache, pattern, share):
    write_hub(tmp_path, train=rows([0, 1]))
    corpus = from_hub(tmp_path)
    [file] = cache.rglob(pattern)
    whole = file.read_bytes()
    file.write_bytes(whole[: int(share * len(whole))])
    assert from_hub(tmp_path) == corpus
    assert file.read_bytes() == whole


def test_a_cache_is_kept_when_its_source_is_gone(tmp_path, cache):
    write_hub(tmp_path, train=rows([0, 1]))
    from_hub(tmp_path)
    shutil.move(tmp_path / "d/train.parquet", tmp_path)
    with pytest.raises(InputError, match='Could not load "d"'):
        from_hub(tmp_path)
    assert list(cache.rglob("*.arrow"))


def test_a_gate_met_while_downloading_is_named_too(tmp_path, monkeypatch):
    def refuse(**_):
        raise FileNotFoundError from GatedRepoError("401", response=Mock(headers={}))

    write_hub(tmp_path, train=rows([0, 1]))
    monkeypatch.setattr(datasets, "load_dataset", refuse)
    with pytest.raises(InputError, match=r"it is gated.*HF_TOKEN"):
        from_hub(tmp_path)


class RefusingHub(BaseHTTPRequestHandler):
    """Answers as the hub does for owner/GatedRepo and owner/RepoNotFound. Else it forbids."""

    def do_HEAD(self):
        code = next((code for code in ("GatedRepo", "RepoNotFound") if code in self.path), "")
        self.send_response(401 if code else 403)
        self.send_header("X-Error-Code", code)
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_HEAD


LOAD = """
import sys
from heron_bench.config.schema import DatasetSpec
from heron_bench.data.loader import load_corpus
from heron_bench.errors import InputError
try:
    load_corpus(DatasetSpec(name="d", hub=sys.argv[1]))
except InputError as error:
    print(error)
"""


@pytest.mark.parametrize(
    ("name", "offline", "phrases"),
    [
        ("GatedRepo", "0", ["it is gated", "HF_TOKEN"]),
        ("RepoNotFound", "0", ["doesn't exist", "HF_TOKEN if the dataset is private"]),
        ("behind-a-proxy", "0", ["cannot be reached"]),
        ("offline", "1", ["cannot be reached"]),
    ],
)
def test_a_hubs_refusal_gets_a_short_and_true_message(heron, tmp_path, name, offline, phrases):
    with ThreadingHTTPServer(("127.0.0.1", 0), RefusingHub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        # The libraries read these as they are imported, hence a process of its own.
        env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "home"),
            "HF_HUB_OFFLINE": offline,
        }
        message = heron(f"owner/{name}", program=("-c", LOAD), env=env).stdout
        server.shutdown()
    assert all(phrase in message for phrase in phrases), message
    assert len(message) < 250
