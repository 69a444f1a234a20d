"""Downloads, against a stand-in for the hub on this machine."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
import toy_victims
import toys
import transformers
from huggingface_hub import constants

from heron_bench.config.file import load_benchmark
from heron_bench.errors import InputError
from heron_bench.models.hub import CHECKPOINT_FILES, download
from heron_bench.zoo.plan import plan_zoo
from heron_bench.zoo.store import Store

MODEL, COMMIT = "owner/toy", "a" * 40
PATTERNS = [*CHECKPOINT_FILES, "README.md"]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        files, refusal = self.server.files, self.server.refusal
        name = self.path.rpartition("/")[2]
        if refusal and refusal[0] in self.path:
            self.answer(b"", refusal[1], {"X-Error-Code": refusal[2]})
        elif "/tree/" in self.path:
            listing = [
                {"type": "file", "path": path, "size": len(content), "oid": etag(content)}
                for path, content in files.items()
            ]
            self.answer(json.dumps(listing).encode())
        elif self.path.startswith("/api/"):
            self.answer(json.dumps({"id": MODEL, "sha": COMMIT}).encode())
        elif name in files:
            self.answer(files[name], headers={"ETag": etag(files[name])})
        else:
            self.answer(b"", 404, {"X-Error-Code": "EntryNotFound"})

    def do_HEAD(self):
        self.do_GET()

    def answer(self, body, status=200, headers=None):
        self.send_response(status)
        usual = {"X-Repo-Commit": COMMIT, "Content-Length": len(body)}
        for key, value in (usual | (headers or {})).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def etag(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    toys.save_victim(tmp_path / "published")
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files = {file.name: file.read_bytes() for file in (tmp_path / "published").iterdir()}
    server.files |= {"README.md": b"A toy.", "spiece.model": b"Another class would read this."}
    server.refusal = None
    endpoint = f"http://127.0.0.1:{server.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", endpoint)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr("time.sleep", lambda _: None)  # Between retries.
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    with server:
        yield server
        server.shutdown()


@pytest.fixture
def go_offline(monkeypatch):
    return lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


@pytest.mark.parametrize(
    ("refusal", "message"),
    [
        (("/resolve/", 401, "GatedRepo"), "it is gated. Accept its terms.*HF_TOKEN"),
        (("/resolve/", 403, "GatedRepo"), "it is gated. Accept its terms.*HF_TOKEN"),
        (("/", 401, "RepoNotFound"), "no such model, or it is private.*HF_TOKEN"),
        (("/", 404, "RepoNotFound"), "no such model, or it is private.*Check the id"),
        (("/", 404, "RevisionNotFound"), "no such revision"),
        (("/", 403, ""), "access was refused.*HF_TOKEN"),
        (("/", 429, ""), "rate limit.*HF_TOKEN"),
        (("/resolve/", 429, ""), "rate limit.*HF_TOKEN"),
        (("/", 503, ""), "HTTP 503. Try again later"),
    ],
)
def test_a_refused_download_names_its_cause(hub, refusal, message):
    hub.refusal = refusal
    with pytest.raises(InputError, match=message):
        download(MODEL, PATTERNS)


def test_an_unreachable_hub_is_named(hub):
    hub.shutdown()
    hub.server_close()
    with pytest.raises(InputError, match="cannot be reached"):
        download(MODEL, PATTERNS)


def test_a_malformed_id_is_named(hub):
    with pytest.raises(InputError, match="not of the form owner/name"):
        download("models/mine/best", PATTERNS)


@pytest.mark.parametrize("name", [MODEL, f"{MODEL}@{COMMIT}"])
def test_offline_what_transformers_cached_is_enough(hub, go_offline, name):
    download(MODEL, ["config.json"])  # This caches the list of files, with its README.
    transformers.AutoModel.from_pretrained(MODEL)
    transformers.AutoTokenizer.from_pretrained(MODEL)
    go_offline()
    folder = download(name, PATTERNS)
    assert (folder / "model.safetensors").read_bytes() == hub.files["model.safetensors"]
    assert not (folder / "README.md").exists()


@pytest.mark.parametrize("cached", [["README.md"], ["*.json"], ["config.json", "model*"]])
def test_offline_a_cache_without_the_weights_or_tokenizer_is_refused(hub, go_offline, cached):
    download(MODEL, cached)
    go_offline()
    with pytest.raises(InputError, match="HF_HUB_OFFLINE is set"):
        download(MODEL, PATTERNS)


@pytest.mark.parametrize("file", ["model.safetensors", "tokenizer.json"])
def test_a_truncated_cache_refills_or_says_why_not(hub, go_offline, file):
    toy_victims.truncate(download(MODEL, PATTERNS) / file)
    path = download(MODEL, PATTERNS) / file
    assert path.read_bytes() == hub.files[file]
    toy_victims.truncate(path)
    go_offline()
    with pytest.raises(InputError, match=f"cached copy .* damaged: .*{file} .*HF_HUB_OFFLINE"):
        download(MODEL, PATTERNS)


def test_a_dry_run_checks_a_hub_victim_without_its_weights(hub, tmp_path):
    def plan(text):
        triggers = [{"name": "word", "text": text}]
        source = load_benchmark(toys.write_benchmark(tmp_path, victims=[MODEL], triggers=triggers))
        return plan_zoo(source, Store(tmp_path / "zoo"), dry_run=True)

    assert plan(toys.TRIGGER).trials
    with pytest.raises(InputError, match=r"only \[UNK\]"):
        plan("🙃")
    assert not list((tmp_path / "cache").rglob("model.safetensors"))
