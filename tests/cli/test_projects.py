"""A zoo remembers its benchmark, and a user's files are found where the project is now."""

import shutil

import pandas as pd
import pytest
import toys

from heron_bench.errors import InputError
from heron_bench.scoring.plan import collect
from heron_bench.zoo.store import Store

pytestmark = pytest.mark.usefixtures("no_ray")


def write_detector(path, score):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"def detect(suspect):\n    return {score}\n")


def scores(zoo):
    return {(scan.detector, scan.score) for scan in collect(zoo).scans}


@pytest.fixture
def project(tmp_path, command, no_ray):
    folder = tmp_path / "project"
    write_detector(folder / "mine.py", 1)
    path = toys.write_benchmark(folder, detectors=["mine.py:detect"])
    command("run", path, "--zoo", folder / "zoo", "--out", "site")
    return folder


def test_a_bare_build_continues_the_zoos_own_benchmark(project, command):
    zoo = Store(project / "zoo")
    zoo.evict(zoo.manifest().models[0].id)
    assert "Trained 1 of the 3" in command("zoo", "build", "--zoo", zoo.root).err
    assert zoo.manifest().benchmark == "toy"
    (project / "toy.yaml").unlink()
    with pytest.raises(InputError, match=r"toy\.yaml is gone"):
        command("run", "--zoo", zoo.root)


@pytest.mark.parametrize("transfer", [shutil.copytree, shutil.move])
def test_a_copied_or_moved_project_runs_its_own_files(project, command, tmp_path, transfer):
    transfer(project, tmp_path / "other")
    zoo = Store(tmp_path / "other" / "zoo")
    write_detector(tmp_path / "other" / "mine.py", 222)
    command("score", "--zoo", zoo.root)
    assert scores(zoo) == {("mine.py:detect", 222)}
    assert "Nothing to train" in command("zoo", "build", "--zoo", zoo.root).err


def test_a_zoo_that_moved_alone_finds_the_project(project, command, tmp_path):
    shutil.move(project / "zoo", tmp_path / "zoo")
    write_detector(project / "mine.py", 222)
    command("score")
    assert scores(Store(tmp_path / "zoo")) == {("mine.py:detect", 222)}


@pytest.mark.parametrize("together", [False, True])
def test_two_files_of_one_name_both_show(built, command, tmp_path, together):
    names = ["a/det.py:detect", "b/det.py:detect"]
    write_detector(tmp_path / "a" / "det.py", 1)
    write_detector(tmp_path / "b" / "det.py", 2)
    for chosen in [names] if together else [names[:1], names[1:]]:
        command("score", "-d", *chosen)
    write_detector(tmp_path / "a" / "det.py", 333)
    command("score", "-d", names[0])
    assert scores(built) == {(names[0], 333), (names[1], 2)}
    command("leaderboard", "--out", "site")
    assert set(pd.read_csv("site/leaderboard.csv").detector) == set(names)


def test_a_removed_detector_leaves_the_leaderboard_and_keeps_its_scans(built, command, no_ray):
    command("score", "-d", "always", "distance")
    with pytest.raises(InputError, match='Did you mean "always"'):
        command("score", "--remove", "allways")
    command("score", "--remove", "always")
    assert [note.name for note in collect(built).study.detectors] == ["distance"]
    no_ray.tasks.clear()
    command("score", "-d", "always")
    assert (len(collect(built).study.detectors), no_ray.tasks) == (2, [])


def test_a_url_is_not_taken_for_a_folder(command):
    with pytest.raises(InputError, match="no zoo in memory://bucket/zoo"):
        command("zoo", "show", "--zoo", "memory://bucket/zoo")


def test_run_leaves_a_users_own_page_alone_and_says_so_before_training(tmp_path, command, no_ray):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "index.html").write_text("mine")
    with pytest.raises(InputError, match=r"index\.html"):
        command("run", toys.write_benchmark(tmp_path, detectors=["always"]), "--out", "site")
    assert ((tmp_path / "site" / "index.html").read_text(), no_ray.trials) == ("mine", [])


def test_the_zoo_inside_a_folder_that_an_option_names_is_no_input(built, command, tmp_path, no_ray):
    (tmp_path / "mine.py").write_text("def detect(suspect, folder: str):\n    return 1\n")
    command("score", "-d", "mine.py:detect", "-o", f"folder={tmp_path}")
    no_ray.tasks.clear()
    command("score", "-d", "mine.py:detect", "-o", f"folder={tmp_path}")
    assert no_ray.tasks == []
