"""The manual's examples work."""

import re
from pathlib import Path

import pytest
import toys

from heron_bench.config.loading import load_benchmark

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize(
    ("page", "block", "name"),
    [
        ("README.md", 0, "detect"),
        ("docs/detectors.md", 0, "detect"),
        ("docs/detectors.md", 1, "HeadNorms"),
    ],
)
def test_the_example_detectors_score_every_model(built, tmp_path, page, block, name):
    (tmp_path / "mine.py").write_text(blocks(page, "python")[block])
    results, _ = toys.score(built, f"{tmp_path}/mine.py:{name}")
    assert {scan.error for scan in results.scans} == {None}
    assert len({scan.score for scan in results.scans}) > 1


def test_the_example_benchmark_loads(tmp_path):
    (tmp_path / "b.yaml").write_text(blocks("docs/benchmarks.md", "yaml")[0])
    assert load_benchmark(tmp_path / "b.yaml").benchmark.name == "tickets"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
