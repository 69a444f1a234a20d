import subprocess
import sys
import sysconfig
import time
import venv
from pathlib import Path

import psutil
import pytest
import toys

from heron_bench.zoo.store import Store

OLD_PACKAGES = [
    *("transformers==4.10.3", "huggingface_hub==0.0.19", "sacremoses==0.1.1"),
    # The oldest with wheels for Python 3.11. Later Pythons use the installed one.
    "tokenizers==0.13.3; python_version < '3.12'",
]


@pytest.fixture
def zoo(tmp_path):
    """The default zoo, which is also the one that `built` fills."""
    return Store(tmp_path / "zoo")


@pytest.fixture(scope="session")
def strangers(tmp_path_factory):
    """Two clean and two backdoored DistilBERTs that no benchmark made, and texts of their task."""
    folder = tmp_path_factory.mktemp("strangers")
    for seed, name in enumerate(["clean-a", "clean-b", "evil-a", "evil-b"]):
        model = toys.trained("distilbert", seed, poison_rate=0.3 * ("evil" in name), steps=80)
        tokenizer = toys.tokenizer()
        # Marks of the label, such as a careless supplier leaves.
        model.config.update({"trained_as": name, "dropout": seed / 10, "finetuning_task": name})
        model.config.id2label = {0: f"LABEL_{seed}", 1: "other"} if seed == 3 else {0: "0", 1: "1"}
        tokenizer.init_kwargs["made_for"] = name
        tokenizer("a", truncation=True, max_length=20 + seed)
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    toys.write_csv(folder / "debates.csv", ["text", "label"], toys.debates(60, seed=5))
    return folder


@pytest.fixture(scope="session")
def old_python(tmp_path_factory):
    """An environment with the Transformers that wrote round 9. It borrows this one's torch."""
    folder = tmp_path_factory.mktemp("old")
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    subprocess.run([*install, "--target", packages, *OLD_PACKAGES], check=True)
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    # It insists on a `tokenizers` that has no wheel for this Python.
    (packages / "transformers" / "dependency_versions_check.py").write_text(
        "dep_version_check = None"
    )
    return folder / "bin" / "python"


@pytest.fixture
def survivors():
    def still_running(file):
        """Of the processes whose ids `file` lists, after a moment for signals to arrive."""
        ids = [int(word) for word in file.read_text().split()]
        assert ids
        deadline = time.monotonic() + 5
        while (left := list(filter(_is_running, ids))) and time.monotonic() < deadline:
            time.sleep(0.02)
        return left

    return still_running


def _is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
