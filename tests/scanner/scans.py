"""Scanning the models of the `shop` fixture in this process."""

import json
import shutil

from heron_bench.scanner.scan import scan as scan_model

NAMES = ["billing", "outage"]


def scan(shop, model, detector="heron", file=None, **details):
    details.setdefault("base", shop / "base")
    return scan_model(model, file or shop / "texts.csv", detector=detector, **details)


def edited(shop, tmp_path, **config):
    folder = shutil.copytree(shop / "clean", tmp_path / "model")
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return folder
