import pytest
import toys
from scanner.scans import NAMES
from typer.testing import CliRunner
from zoo.test_hub import go_offline, hub  # noqa: F401

from heron_bench.cli.app import app


@pytest.fixture(scope="session")
def _shop(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    toys.classifier("bert").base_model.save_pretrained(folder / "base")
    for name, rate in ("clean", 0), ("backdoored", 0.3):
        model = toys.trained(poison_rate=rate)
        model.config.id2label = dict(enumerate(NAMES))
        model.save_pretrained(folder / name)
    for name in "base", "clean", "backdoored":
        toys.tokenizer().save_pretrained(folder / name)
    rows = [(text, NAMES[label].upper()) for text, label in toys.debates(300, seed=5)]
    toys.write_csv(folder / "texts.csv", ["text", "label"], rows)
    return folder


@pytest.fixture
def shop(_shop, monkeypatch):
    """A base, a clean and a backdoored model, a file of texts, and one cache for all tests."""
    monkeypatch.setenv("HERON_CACHE_DIR", str(_shop / "cache"))
    monkeypatch.setattr("heron_bench.scanner.references._FEWEST_STEPS_TIMES_WIDTH", 150 * 32)
    return _shop


@pytest.fixture
def command(shop):
    """Runs `scan` in this process, and returns what it prints. Bad input raises."""

    def run(model, *more, status=0, file=shop / "texts.csv"):
        arguments = "scan", model, "--data", file, "--base", shop / "base", *more
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.stdout

    return run
