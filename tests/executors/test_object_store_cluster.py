"""A head and two workers with no folder in common, and a zoo on a real S3 server.

It needs Linux, root and SeaweedFS, so it runs only where HERON_TEST_WEED names the `weed` program.
"""

import json
import os
import secrets
import shutil
import sys
import time

import psutil
import pytest
import toys
from executors import namespaces
from executors.disturbing import MARK, wait_until

from heron_bench.zoo.store import Store

WEED = os.environ.get("HERON_TEST_WEED")
ZOO = "s3://heron/zoo"
SECONDS_ALLOWED = 900
ENVIRONMENT = {
    "PATH": os.environ["PATH"],
    "AWS_ENDPOINT_URL": "http://10.77.0.1:8333",
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
}
IDENTITY = {
    "name": "heron",
    "credentials": [{"accessKey": "dummy", "secretKey": "dummy"}],
    "actions": ["Admin", "Read", "Write", "List"],
}
CREATE_BUCKET = """
import fsspec, tenacity
retry = tenacity.retry(wait=tenacity.wait_fixed(1), stop=tenacity.stop_after_delay(200))
retry(fsspec.filesystem("s3").mkdir)("heron")
"""
REPORT = f"""
import json
from heron_bench.scoring.plan import collect
from heron_bench.zoo.store import Store
zoo = Store("{ZOO}")
checksums = {{e.id: zoo.stored_checksum(f"models/{{e.id}}") for e in zoo.manifest().models}}
scores = {{f"{{scan.detector}} {{scan.model}}": scan.score for scan in collect(zoo).scans}}
json.dump([checksums, scores], open("report.json", "w"))
"""
# It waits for as long as its machine has a file named hold.
DETECTOR = f"""
import pathlib, time

def detect(suspect):
    while (pathlib.Path.home() / "hold").exists():
        (pathlib.Path.home() / "held").touch()
        time.sleep(0.05)
    return {MARK}
"""


def start_server(machine):
    (machine.disk / "s3.json").write_text(json.dumps({"identities": [IDENTITY]}))
    return machine.start(
        *(WEED, "server", "-dir=.", f"-ip={machine.address}", "-master.telemetry=false"),
        *("-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-master.volumeSizeLimitMB=64"),
        *("-volume.max=32", "-volume.preStopSeconds=0"),
        log="server.log",
    )


def kill_server(server):
    """Asked to stop, it would go on answering for half a minute."""
    (weed,) = psutil.Process(server.pid).children()
    weed.kill()
    server.wait(SECONDS_ALLOWED)


def text(machine, pattern):
    return "".join(file.read_text() for file in machine.disk.glob(pattern) if file.is_file())


def logs(machine):
    return text(machine, "cache/zoos/*-0/files")


def failed_requests(*machines):
    return sum(logs(machine).count("A request to") for machine in machines)


def cached_folders(machine):
    return len(list(machine.disk.glob("cache/zoos/*/checksum")))


@pytest.mark.skipif(not WEED, reason="HERON_TEST_WEED does not name SeaweedFS's program")
def test_a_killed_worker_and_a_restarted_server_change_no_result(tmp_path):
    (tmp_path / "mine.py").write_text(DETECTOR)
    benchmark = toys.write_benchmark(
        tmp_path,
        triggers=["word", "sentence"],
        calibration={"models": 12, "poison_rate": 0.3, "learning_rate": 5e-3, "epochs": 8},
        detectors=["mine.py:detect", "distance"],
    )
    with namespaces.network(["server", "head", "lost", "kept"], ENVIRONMENT) as machines:
        storage, head, lost, kept = machines

        def wait_for(condition, process, machine, log):
            def has_happened():
                time.sleep(0.1)
                assert process.poll() is None or condition(), text(machine, log) + logs(machine)
                return condition()

            wait_until(has_happened, seconds=SECONDS_ALLOWED)

        def finish(process, log):
            assert process.wait(SECONDS_ALLOWED) == 0, text(head, log)

        def start_ray(*nodes):
            for node, process in [(node, node.start_ray(head)) for node in nodes]:
                wait_for(lambda n=node: "Ray is up" in text(n, "ray.log"), process, node, "ray.log")

        server = start_server(storage)
        start_ray(head)
        start_ray(lost, kept)
        finish(head.start(sys.executable, "-c", CREATE_BUCKET, log="bucket.log"), "bucket.log")
        shutil.copytree(tmp_path, head.disk, dirs_exist_ok=True)
        (kept.disk / "hold").touch()
        run = head.start(
            *(sys.executable, "-m", "heron_bench", "run", "toy.yaml", "--zoo", ZOO),
            *("--address", f"{head.address}:{namespaces.RAY_PORT}"),
            log="run.log",
        )

        def restart_server(server):
            """It stays away until the command or its worker has failed to reach it."""
            kill_server(server)
            before = failed_requests(head, kept)
            if (kept.disk / "held").exists():
                (kept.disk / "hold").unlink()
            wait_for(lambda: failed_requests(head, kept) > before, run, head, "run.log")
            return start_server(storage)

        # Each worker has the victim, and has uploaded a model.
        wait_for(lambda: min(map(cached_folders, (lost, kept))) >= 2, run, head, "run.log")
        lost.kill()
        assert "Trained" not in text(head, "run.log")
        server = restart_server(server)
        wait_for((kept.disk / "held").exists, run, head, "run.log")
        restart_server(server)
        finish(run, "run.log")
        finish(head.start(sys.executable, "-c", REPORT, log="report.log"), "report.log")
        checksums, scores = json.loads(text(head, "report.json"))

    alone = Store(tmp_path / "zoo")
    assert checksums == {row.id: alone.checksum(row.id) for row in toys.build(benchmark, alone)}
    scans = toys.score(alone, f"{tmp_path}/mine.py:detect", "distance")[0].scans
    assert scores == {f"{scan.detector} {scan.model}": scan.score for scan in scans}
    assert None not in scores.values()
