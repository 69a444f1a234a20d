"""The real command on a real, private Ray."""

import json
import os
import socket

import pandas as pd
import pytest
import toys
from executors import loopback

from heron_bench.scoring.records import listed_detectors
from heron_bench.zoo.quality import finished_rows
from heron_bench.zoo.store import Store

CHATTY = """
import os, sys, warnings
from heron_bench.detectors import Finding

def detect(suspect):
    print("chatter"), print("chatter", file=sys.stderr), warnings.warn("chatter")
    return Finding(len(suspect.examples), evidence={"process": os.getpid(), "nice": os.nice(0)})
"""


@pytest.fixture
def other_cluster():
    """Stands in for somebody else's Ray. Nothing may connect to it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        yield f"127.0.0.1:{listener.getsockname()[1]}"
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_run_is_right_quiet_and_stays_on_loopback(heron, tmp_path, other_cluster):
    hard = toys.BENCHMARK["intensities"]["hard"]
    path = toys.write_benchmark(
        tmp_path,
        intensities={"stop": hard | {"stop_at_asr": 0.7}, "sweep": hard | {"epochs": [6, 8]}},
        detectors=["mine.py:detect", "always"],
    )
    (tmp_path / "mine.py").write_text(CHATTY)
    # Both ways in which a bare ray.init() finds a running cluster, in a path too long for sockets.
    (tmp_path / "ray").mkdir()
    (tmp_path / "ray" / "ray_current_cluster").write_text(other_cluster)
    environment = {"RAY_ADDRESS": other_cluster, "RAY_TMPDIR": str(tmp_path), "HOME": str(tmp_path)}
    done = heron("run", path, prefix=loopback.tracer(), env=environment)

    loopback.assert_stayed_on_loopback(tmp_path)
    assert not (tmp_path / ".ray").exists()

    assert done.stdout.startswith("Leaderboard: toy")
    for line in done.stderr.splitlines():
        assert line.startswith(("Training", "Trained", "Scanning", "Wrote")), done.stderr
    zoo = Store(tmp_path / "zoo")
    assert "chatter" in zoo.log_path.read_text()
    table = pd.read_csv(tmp_path / "leaderboards" / "toy" / "leaderboard.csv")
    assert set(table.detector) == {"mine.py:detect", "always"}
    assert set(table.failed) == {0}

    files = zoo.root.glob(f"scans/{listed_detectors(zoo)[1].identity.key}/*")
    records = [json.loads(file.read_text()) for file in files]
    assert len(records) == 6
    assert len({record["evidence"]["process"] for record in records}) <= os.cpu_count()
    assert {record["evidence"]["nice"] for record in records} == {os.nice(0)}

    alone = Store(tmp_path / "without-ray")
    assert toys.build(path, alone) == finished_rows(zoo, zoo.manifest())
    for entry in zoo.manifest().models:
        assert zoo.training_record(entry.id).checksum == alone.training_record(entry.id).checksum
