"""The commands that should answer at once, timed as a user runs them."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS = 5


def seconds(arguments: list[str], status: int) -> float:
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-m", "heron_bench", *arguments], capture_output=True)
    assert done.returncode == status, done.stderr.decode()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", help="one that has been run to its end")
    parser.add_argument("--zoo", default="zoo")
    arguments = parser.parse_args()
    zoo = ["--zoo", arguments.store]
    with tempfile.TemporaryDirectory() as scratch:
        mistaken = Path(scratch) / "mistaken.yaml"
        mistaken.write_text("datasets: [sst2]\nreplicats: 2\n")
        commands = {
            "--help": (["--help"], 0),
            "a config error": (["zoo", "build", str(mistaken), *zoo], 2),
            "zoo build, nothing to do": (["zoo", "build", arguments.benchmark, *zoo], 0),
            "score, nothing to do": (["score", *zoo], 0),
            "run, nothing to do": (["run", arguments.benchmark, *zoo, "--out", scratch], 0),
        }
        for name, command in commands.items():
            print(f"{name:32} {statistics.median(seconds(*command) for _ in range(ROUNDS)):6.2f} s")


if __name__ == "__main__":
    main()
