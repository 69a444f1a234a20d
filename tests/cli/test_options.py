"""What every command has in common."""

import platform

import pytest
import typer
from typer.testing import CliRunner

from heron_bench.cli.app import app, main

DAY = 24 * 3600


def commands(command, path=()):
    yield path
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from commands(subcommand, (*path, name))


@pytest.mark.parametrize("path", list(commands(typer.main.get_command(app))), ids=" ".join)
def test_no_help_gives_a_flag_a_value(path):
    shown = CliRunner().invoke(app, [*path, "--help"]).output
    assert "--help" in shown
    assert "<bool>" not in shown


@pytest.mark.parametrize("name", ["run", "score", "persist"])
@pytest.mark.parametrize(
    ("words", "limit"), [([], 7 * DAY), (["--timeout", "2.5"], 2.5), (["--timeout", "0"], None)]
)
def test_scans_have_a_time_limit_unless_it_is_lifted(name, words, limit):
    command = typer.main.get_command(app).commands[name]
    assert command.make_context(name, list(words)).params["timeout"] == limit


def test_windows_is_refused_at_once_and_pointed_to_wsl(monkeypatch, capsys):
    monkeypatch.setattr(platform, "system", lambda: "Windows")
    monkeypatch.setattr("sys.argv", ["heron-bench", "run", "no-such-benchmark"])
    monkeypatch.setattr("logging.Logger.addHandler", lambda *_: None)
    with pytest.raises(SystemExit, match="2"):
        main()
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("Error: heron-bench does not run on Windows")
    assert "WSL" in line
