"""The page in headless Chromium: light on a desktop, and dark on a phone."""

import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
from bs4 import BeautifulSoup
from leaderboard import made_up

from heron_bench.leaderboard.formats import full_report
from heron_bench.leaderboard.grading import grade
from heron_bench.leaderboard.page import render_page
from heron_bench.reports.tables import DASH

BROWSERS = ["chromium", "chromium-browser", "google-chrome"]
FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, BROWSERS)), None)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on PATH")
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0
    return [path, *FLAGS, *["--no-sandbox"] * as_root]


@pytest.fixture(scope="module")
def page():
    detectors = [made_up.DBS, made_up.detector("unbroken" * 12)]
    results = made_up.benchmark(detectors, intensities=made_up.GRID)
    results = made_up.with_models(results, lambda m: "word-sweep/0.01" in m.id, status="weak")
    board = grade(results)
    return render_page(board, full_report(board))


@pytest.fixture(scope="module", params=[(1200, False), (360, True)], ids=["desktop", "dark phone"])
def seen(request, browser, page, tmp_path_factory):
    width, dark = request.param
    folder = tmp_path_factory.mktemp("page")
    probe = Path(__file__).with_name("probe.js").read_text()
    # A frame can be narrower than Chromium's smallest window.
    (folder / "frame.html").write_text(
        f'<meta charset="utf-8"><pre></pre><script>{probe}</script>'
        f'<iframe width="{width}" height="800" srcdoc="{html.escape(page)}"></iframe>',
        encoding="utf-8",
    )
    command = [
        *browser,
        f"--user-data-dir={folder / 'profile'}",
        f"--blink-settings=preferredColorScheme={0 if dark else 1}",
        "--dump-dom",
        (folder / "frame.html").as_uri(),
    ]
    dom = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout
    return SimpleNamespace(dark=dark, **json.loads(BeautifulSoup(dom, "html.parser").pre.text))


def test_a_click_sorts_by_number_with_blanks_last(seen):
    for cells, reverse in [(seen.ascending, False), (seen.descending, True)]:
        assert cells[-4:] == [DASH] * 4
        numbers = [int(cell.split("%")[0]) for cell in cells[:-4]]
        assert {100, 67} <= set(numbers)
        assert numbers == sorted(numbers, reverse=reverse)
    assert seen.triggers == ["sentence"] * 8 + ["word"] * 8


def test_the_page_and_its_leaderboard_fit_the_screen(seen):
    assert (seen.pageOverflow, seen.tableOverflow) == (0, 0)


def test_colours_follow_the_readers_scheme(seen):
    paper, ink = (int(re.findall(r"\d+", colour)[0]) for colour in [seen.background, seen.ink])
    assert (ink - paper if seen.dark else paper - ink) > 180


def test_the_heat_map_has_a_coloured_tile_for_each_cell(seen):
    assert len(seen.tileColours) == 16
    assert len(set(seen.tileColours)) > 2


def test_figures_are_embedded_and_nothing_is_fetched(seen):
    assert [width > 0 for width in seen.imageWidths] == [True] * 3
    assert set(seen.addresses) == {"data:"}
    assert seen.requests == []
