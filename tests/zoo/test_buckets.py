"""Zoos in an object store: moto's S3 server on loopback, and fsspec's memory."""

import gc
import logging
import shutil
import socket
import subprocess
import sys
import threading
import uuid
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import fsspec
import pytest
import toys
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

from heron_bench.errors import HarnessError, InputError
from heron_bench.zoo import remote
from heron_bench.zoo import store as stores
from heron_bench.zoo.cache import cached_folder
from heron_bench.zoo.records import Precision
from heron_bench.zoo.store import PRECISIONS, Store

FLOAT32, BFLOAT16 = Precision(auto="float32"), Precision(auto="bfloat16")
LEARNS = """
from heron_bench.detectors import Finding

class Learns:
    def learn(self, suspects, labels):
        return {"mean": sum(suspect.model.classifier.bias.detach() for suspect in suspects)}

    def scan(self, suspect, learned):
        return Finding(float(suspect.model.classifier.bias[0].detach() - learned["mean"][0]))
"""
HOLDS_AN_ENTRY = """
import sys
from heron_bench.zoo.cache import cached_folder
held = cached_folder("held", 1000, lambda folder: folder.mkdir())
print(held, flush=True)
sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HERON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(remote, "RENEWAL_SECONDS", 0.3)


@pytest.fixture
def server(monkeypatch, tmp_path):
    """It lists its requests, and answers with an S3 error whenever `fault` returns one."""
    state = SimpleNamespace(requests=[], fault=lambda method, path: None)
    moto = DomainDispatcherApplication(create_backend_app)

    def application(environ, start_response):
        request = environ["REQUEST_METHOD"], environ["PATH_INFO"]
        if ".heron-lease" not in environ["PATH_INFO"] + environ["QUERY_STRING"]:
            state.requests.append(request)
        if not (fault := state.fault(*request)):
            return moto(environ, start_response)
        status, code = fault
        start_response(f"{status} {code}", [("Content-Type", "application/xml")])
        body = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
        return [] if request[0] == "HEAD" else [body]

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    listener = make_server("127.0.0.1", 0, application, threaded=True)
    threading.Thread(target=listener.serve_forever, args=[0.01], daemon=True).start()
    settings = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{listener.port}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": str(tmp_path / "no-config"),
        "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "no-credentials"),
    }
    for name in "AWS_PROFILE", "AWS_ENDPOINT_URL_S3", "FSSPEC_S3_ENDPOINT_URL":
        monkeypatch.delenv(name, raising=False)
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    s3 = fsspec.get_filesystem_class("s3")
    s3.clear_instance_cache()
    # The client's own retries would only make the tests slow.
    monkeypatch.setattr(s3, "retries", 1)
    monkeypatch.setitem(
        fsspec.config.conf, "s3", {"config_kwargs": {"retries": {"max_attempts": 0}}}
    )
    bucket = uuid.uuid4().hex
    s3().mkdir(bucket)
    state.url = f"s3://{bucket}/zoo"
    yield state
    listener.shutdown()
    s3.clear_instance_cache()


@pytest.fixture(params=["s3", "memory"])
def url(request):
    if request.param == "memory":
        return f"memory://{uuid.uuid4().hex}/zoo"
    return request.getfixturevalue("server").url


def another_process(url):
    """A store that has read nothing yet."""
    stores._backend.cache_clear()
    return Store(url)


def upload(zoo, url):
    """As any tool would copy a folder."""
    files = (file for file in zoo.root.rglob("*") if file.is_file())
    fs, root = fsspec.url_to_fs(url)
    fs.pipe({f"{root}/{file.relative_to(zoo.root)}": file.read_bytes() for file in files})
    return Store(url)


def put_model(zoo, model, content=b"weights"):
    with zoo.put_weights(model) as folder:
        folder.mkdir()
        (folder / "config.json").write_text("{}")
        (folder / "model.safetensors").write_bytes(content)


def test_a_build_in_a_bucket_gives_the_models_of_a_folder(url, tmp_path):
    path = toys.write_benchmark(tmp_path)
    folder, bucket = Store(tmp_path / "zoo"), Store(url)
    rows = toys.build(path, folder)
    assert toys.build(path, bucket) == rows
    shutil.rmtree(tmp_path / "cache")
    bucket = another_process(url)
    for row in rows:
        assert bucket.checksum(row.id) == folder.checksum(row.id)
        assert bucket.has_same_weights(row.id, folder.weights(row.id))
    assert not bucket.has_same_weights(rows[0].id, folder.weights(rows[1].id))
    assert bucket.absolute_path(bucket.manifest().source.from_zoo) == path


@pytest.fixture
def _frozen_heap():
    """As in a worker. A full cache collects garbage, which is slow with all of torch to search."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.mark.usefixtures("_frozen_heap")
def test_an_uploaded_zoo_scores_the_same_through_a_small_cache(built, url, tmp_path, monkeypatch):
    monkeypatch.setenv("HERON_CACHE_GB", "0.0003")
    (tmp_path / "mine.py").write_text(LEARNS)
    bucket, names = upload(built, url), ("distance", f"{tmp_path}/mine.py:Learns")
    results, expected = toys.score(bucket, *names)[0], toys.score(built, *names)[0]
    scores = [[(scan.model, scan.score) for scan in each.scans] for each in (results, expected)]
    assert scores[0] == scores[1]
    assert {scan.error for scan in results.scans} == {None}
    assert toys.score(another_process(url), *names)[1] == 0
    assert len(list(tmp_path.glob("cache/zoos/*/files/config.json"))) < len(results.scans) / 4


def test_records_are_fetched_once_however_often_they_are_polled(server):
    keys = [str(number) for number in range(40)]
    for key in keys:
        Store(server.url).put(PRECISIONS, key, FLOAT32)
    zoo = another_process(server.url)

    def poll():
        zoo.refresh()
        server.requests.clear()
        return [zoo.get(PRECISIONS, key) for key in [*keys, *map(str, range(100, 140))]]

    assert poll() == [FLOAT32] * 40 + [None] * 40
    poll()
    fsspec.filesystem("s3").pipe(zoo.path(PRECISIONS, "30"), BFLOAT16.serialized())
    assert poll().index(BFLOAT16) == 30
    assert len(server.requests) < len(keys) / 2


def test_the_first_record_counts(url):
    assert Store(url).put_first(PRECISIONS, "victim", FLOAT32) == FLOAT32
    assert another_process(url).put_first(PRECISIONS, "victim", BFLOAT16) == FLOAT32


def test_an_upload_that_breaks_off_does_not_count_and_is_cleared_away(server):
    zoo = Store(server.url)
    server.fault = lambda method, path: path.endswith(".safetensors") and (403, "AccessDenied")
    with pytest.raises(InputError, match="was refused access"):
        put_model(zoo, "half")
    server.fault = lambda *_: None
    assert not another_process(server.url).has_weights("half")
    fs, root = fsspec.url_to_fs(server.url, use_listings_cache=False)
    assert fs.find(f"{root}/models")
    with zoo.locked():
        assert not fs.find(f"{root}/models")


@pytest.mark.parametrize("failures", [1, 2])
@pytest.mark.parametrize("fault", [(503, "ServiceUnavailable"), (404, "NoSuchBucket")])
def test_a_server_that_comes_back_is_waited_for(server, fault, failures, tmp_path):
    zoo = Store(server.url)

    @contextmanager
    def outage():
        zoo.refresh()
        server.requests.clear()
        server.fault = lambda *_: len(server.requests) <= failures and fault
        yield
        assert len(server.requests) > failures

    with outage():
        put_model(zoo, "model")
    with outage():
        zoo.put(PRECISIONS, "victim", FLOAT32)
    with outage():
        assert zoo.get(PRECISIONS, "victim") == FLOAT32
    shutil.rmtree(tmp_path / "cache")
    with outage():
        assert (zoo.weights("model") / "model.safetensors").read_bytes() == b"weights"
    client = remote.Client(server.url)
    with outage():
        client.copy("models/model/model.safetensors", "copy")
    assert client.read("copy") == b"weights"


def test_a_server_that_stays_away_ends_the_command(server, monkeypatch):
    monkeypatch.setenv("HERON_STORE_RETRY_SECONDS", "0.1")
    zoo = Store(server.url)
    server.fault = lambda *_: (503, "ServiceUnavailable")
    with pytest.raises(HarnessError, match=r"has not answered .* for 0.1 s"):
        zoo.get(PRECISIONS, "victim")


def test_a_wrong_bucket_wrong_credentials_and_a_wrong_server_are_told_apart(server, monkeypatch):
    with pytest.raises(InputError, match="bucket of s3://no-such-bucket/zoo does not exist"):
        Store("s3://no-such-bucket/zoo")
    server.fault = lambda *_: (403, "InvalidAccessKeyId")
    with pytest.raises(InputError, match=r"refused access .*AWS_ACCESS_KEY_ID"):
        Store(server.url)
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{reserved.getsockname()[1]}")
        fsspec.get_filesystem_class("s3").clear_instance_cache()
        with pytest.raises(InputError, match=r"Cannot reach .*AWS_ENDPOINT_URL"):
            another_process(server.url)


def test_a_missing_package_and_an_unknown_scheme_are_explained(server, monkeypatch):
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, "s3")
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(InputError, match=r"pip install .*\.\[s3\]"):
        Store(server.url)
    with pytest.raises(InputError, match="is no URL that a zoo can have"):
        Store("nonsense://bucket/zoo")


def test_a_file_url_is_the_folder(tmp_path):
    assert Store((tmp_path / "my zoo").as_uri()) == Store(tmp_path / "my zoo")


def test_a_second_writer_is_refused_until_the_first_ends(url):
    with Store(url).locked(), pytest.raises(InputError, match="Another heron-bench command"):
        another_process(url).locked().__enter__()
    with another_process(url).locked():
        Store(url).put(PRECISIONS, "victim", FLOAT32)


def test_a_lease_that_is_not_renewed_is_taken_over_and_its_holder_stops(url, monkeypatch):
    monkeypatch.setattr(remote, "RENEWAL_SECONDS", 0.02)
    monkeypatch.setattr(remote, "repeated", lambda *_: nullcontext())
    suspended = stores._backend(url)
    with suspended.locked(), another_process(url).locked():
        with pytest.raises(HarnessError, match="Another command took over"):
            suspended.write("heron-zoo.json", b"{}")
        Store(url).put(PRECISIONS, "victim", FLOAT32)


def test_damage_in_the_bucket_is_found_set_aside_and_put_back(built, url, command):
    zoo = upload(built, url)
    model = zoo.manifest().models[0].id
    zoo.weights(model)
    fs, file = fsspec.url_to_fs(f"{zoo.model_path(model)}/model.safetensors")
    fs.pipe_file(file, b"damaged")
    zoo.refresh()
    with pytest.raises(InputError, match="is damaged"):
        zoo.weights(model)
    verify = "zoo", "verify", "--zoo", url
    assert f"Damaged: models/{model}" in command(*verify, "--quick", "--repair", status=1).out
    assert zoo.state(model) == "evicted"
    command(*verify, "--undo")
    assert (zoo.state(model), fs.cat_file(file)) == ("trained", b"damaged")
    with pytest.raises(InputError, match="no repair to undo"):
        command(*verify, "--undo")


def test_a_cached_copy_is_used_until_it_or_the_original_changes(server):
    zoo = Store(server.url)
    put_model(zoo, "model")

    def downloads():
        server.requests.clear()
        file = zoo.weights("model") / "model.safetensors"
        return file, sum(m == "GET" and p.endswith(".safetensors") for m, p in server.requests)

    file, count = downloads()
    assert count == 0
    file.write_bytes(b"damaged on this disk")
    file, count = downloads()
    assert (file.read_bytes(), count) == (b"weights", 1)
    put_model(zoo, "model", b"retrained")
    assert downloads()[0].read_bytes() == b"retrained"


def test_the_cache_drops_the_oldest_entry_that_no_process_holds(tmp_path, monkeypatch):
    monkeypatch.setenv("HERON_CACHE_GB", "3e-6")

    def use(*keys):
        for key in keys:
            cached_folder(key, 1000, lambda folder: folder.mkdir())
        return {entry.name[:-5] for entry in tmp_path.glob("cache/zoos/*-1000")}

    command = [sys.executable, "-c", HOLDS_AN_ENTRY]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline()
        assert use("a", "b", "c") == {"held", "b", "c"}
        holder.kill()
    assert use("d") == {"b", "c", "d"}


def test_a_worker_must_see_the_drivers_own_zoo(url):
    with Store(url).sentinel() as name:
        another_process(url).require_sentinel(name)
        with pytest.raises(InputError, match="cannot see"):
            Store(f"{url}-copy").require_sentinel(name)


def test_the_log_reaches_the_bucket_in_parts(url):
    zoo, (fs, root) = Store(url), fsspec.url_to_fs(url, use_listings_cache=False)
    lines = [b"first\n", b"x" * 2**20 + b"\n", b"last\n"]
    for line in lines:
        with zoo.log_path.open("ab") as log:
            log.write(line)
        zoo.save_log()
    parts = [fs.cat_file(name) for name in fs.find(f"{root}/logs")]
    assert parts == [lines[0] + lines[1], lines[2]]
