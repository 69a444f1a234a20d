"""A TrojAI command line as a detector."""

import json
import sys

import pytest
import toys

from heron_bench.config.plugins import DetectorSpec
from heron_bench.detectors import Suspect
from heron_bench.detectors.loader import load_detector
from heron_bench.errors import InputError
from heron_bench.scoring.records import listed_detectors
from heron_bench.trojai.command import Command, NoResultError

NOSY = """
import hashlib, json, os, sys, zipfile
from pathlib import Path

flags = dict(zip(sys.argv[1::2], sys.argv[2::2]))
stage, files = Path(flags["--model_filepath"]).parents[1], {}
for path in sorted(stage.rglob("*")):
    if path.suffix == ".pt":
        # Weights lie in entries of their own, so this is all but the weights.
        archive = zipfile.ZipFile(path)
        pickled = archive.read(next(name for name in archive.namelist() if "data.pkl" in name))
        files[str(path)] = hashlib.sha256(pickled).hexdigest()
    elif path.name == "clean-example-data.json":
        # Which examples there are follows from the weights.
        files[str(path)] = sorted({key for e in json.loads(path.read_text())["data"] for key in e})
    else:
        files[str(path)] = path.read_text() if path.is_file() else None
seen = json.dumps({"flags": flags, "files": files, "environment": dict(os.environ)})
with open("seen.jsonl", "a") as file:
    print(seen.replace(str(stage), "STAGE"), file=file)
Path(flags["--result_filepath"]).write_text("0.25")
"""


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def scan(tmp_path):
    def run(script, **options):
        """`script` is for the shell. The result file is its sixth argument."""
        (tmp_path / "detector.sh").write_text(script)
        suspect = Suspect(toys.classifier("bert"), toys.tokenizer(), toys.examples(4))
        return Command("sh detector.sh", **options).scan(suspect)

    return run


def test_rule_5_a_command_sees_the_same_for_every_model(built, tmp_path, monkeypatch):
    monkeypatch.setenv("HERON_ZOO", str(built.root))
    (tmp_path / "nosy.py").write_text(NOSY)
    results, _ = toys.score(built, "trojai", command=f"{sys.executable} -S nosy.py")
    assert {scan.score for scan in results.scans} == {0.25}
    seen = (tmp_path / "seen.jsonl").read_text().splitlines()
    assert len(seen) == len(results.scans) > 10
    assert len(set(seen)) == 1
    assert str(built.root) not in seen[0]
    assert not any(model.id in seen[0] for model in results.models)
    files = json.loads(seen[0])["files"]
    assert json.loads(files["STAGE/model/config.json"])["model_architecture"] == "victim"
    assert {"STAGE/tokenizers/victim.pt", "STAGE/model/example_data"} <= files.keys()
    assert listed_detectors(built)[0].identity.threshold == 0.5


@pytest.mark.parametrize(("text", "score"), [("1", 1), (r"0.5\r\n", 0.5), (" 1e-05 ", 1e-5)])
def test_the_result_counts_whatever_the_exit_status(scan, text, score):
    finding = scan(f'printf "{text}" > "$6"; exit 4')
    assert (finding.score, finding.evidence) == (score, {"exit_status": 4})


@pytest.mark.parametrize("text", ["", "nan", "inf", "1.5", "-0.1", "0,5", "0_1", r"0.1\n0.2"])
def test_a_malformed_result_is_a_failure(scan, text):
    with pytest.raises(NoResultError, match="not one number from 0 to 1"):
        scan(f'printf -- "{text}" > "$6"')


def test_a_missing_result_is_a_failure_that_quotes_the_command(scan):
    with pytest.raises(NoResultError, match=r"no result file.*status was 0.*needs a flag"):
        scan("echo needs a flag")


def test_no_child_outlives_a_scan(scan, tmp_path, survivors):
    scan('sleep 600 & echo $! > pids; echo 0 > "$6"')
    with pytest.raises(TimeoutError):
        scan("sleep 600 & echo $! $$ >> pids; wait", timeout=0.5)
    assert len((tmp_path / "pids").read_text().split()) == 3
    assert survivors(tmp_path / "pids") == []


def test_flags_can_be_left_out_and_parameters_are_found(scan, tmp_path):
    (tmp_path / "metaparameters.json").write_text("{}")
    scan('echo "$@" > flags; echo 0 > "$6"', omit="schema_filepath,--scratch_dirpath")
    words = (tmp_path / "flags").read_text().split()
    flags = dict(zip(words[::2], words[1::2], strict=True))
    assert len(flags) == 7
    assert flags["--metaparameters_filepath"] == str(tmp_path / "metaparameters.json")


def test_rule_9_moving_parameters_between_folders_makes_another_detector(tmp_path):
    spec = DetectorSpec(name="trojai", options={"command": "true", "folder": str(tmp_path)})
    folder = tmp_path / "learned_parameters" / "bert"
    folder.mkdir(parents=True)
    (folder / "fit").touch()
    before = load_detector(spec).identity.key
    folder.rename(folder.with_name("roberta"))
    assert load_detector(spec).identity.key != before


def test_rule_9_other_training_data_makes_another_detector(tmp_path):
    spec = DetectorSpec(name="trojai", options={"command": "true", "training_data": "train"})
    (tmp_path / "train").mkdir()
    before = load_detector(spec).identity.key
    (tmp_path / "train" / "model.pt").touch()
    assert load_detector(spec).identity.key != before


def test_rule_9_editing_what_a_command_runs_makes_another_detector(tmp_path):
    options = {"command": f"{sys.executable} main.py --log log.txt", "watch": "extra.bin"}
    names = "main.py", "part.py", "metaparameters.json", "learned_parameters/fit", "extra.bin"
    (tmp_path / "learned_parameters").mkdir()
    for name in (*names, "log.txt"):
        (tmp_path / name).write_text("import part")

    def key_after_editing(name):
        (tmp_path / name).write_text("import part  # edited")
        return load_detector(DetectorSpec(name="trojai", options=options)).identity.key

    keys = [key_after_editing(name) for name in ("main.py", *names[1:])]
    assert len(set(keys)) == len(names)
    assert key_after_editing("log.txt") == keys[-1]
    (tmp_path / "main.py").write_text("import part")
    assert key_after_editing("log.txt") not in keys


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "-o command=VALUE"),
        ({"command": "no-such-program"}, 'no program "no-such-program"'),
        ({"command": "sh gone.py"}, "gone.py does not exist"),
        ({"command": "sh 'open"}, "No closing quotation"),
        ({"command": "sh", "folder": "gone"}, "no folder"),
        ({"command": "sh", "omit": "schema"}, 'no flag "schema"'),
    ],
)
def test_a_command_that_cannot_run_is_refused_before_any_scan(options, message):
    with pytest.raises(InputError, match=message):
        load_detector(DetectorSpec(name="trojai", options=options))
