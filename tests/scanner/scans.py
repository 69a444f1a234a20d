"""Scanning the models of the `shop` fixture in this process."""

import json
import shutil

from heron_bench.data.tables import read_table
from heron_bench.scanner.scan import Request, scan_model
from heron_bench.scoring.selection import choose_detectors

NAMES = ["billing", "outage"]


def scan(shop, model, detector="heron", file=None, progress=None, **details):
    file = file or shop / "texts.csv"
    (chosen,) = choose_detectors([detector], [])
    details = {"base": str(shop / "base")} | details
    request = Request(str(model), file, read_table(file), chosen, **details)
    return scan_model(request, progress or (lambda *_: lambda *_: None))


def edited(shop, tmp_path, **config):
    folder = shutil.copytree(shop / "clean", tmp_path / "model")
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return folder
