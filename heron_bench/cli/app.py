"""The command's entry point. Subcommands import what they need, so that --help is quick."""

import io
import logging
import platform
import signal
import sys
from typing import Annotated

import typer

from heron_bench import __version__
from heron_bench.cli import (
    analyze,
    data,
    leaderboard,
    listing,
    options,
    persist,
    run,
    scan,
    score,
    zoo,
)
from heron_bench.cli.console import Warnings, say
from heron_bench.errors import HarnessError, InputError, reporting_a_full_disk
from heron_bench.logs import printable, quieten_libraries

app = typer.Typer(
    cls=options.PlainFlags,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(run.run)
app.add_typer(zoo.app, name="zoo")
app.command(cls=options.SeveralValues)(score.score)
app.command()(leaderboard.leaderboard)
app.command(cls=options.SeveralValues)(persist.persist)
app.command()(scan.scan)
app.add_typer(analyze.app, name="analyze")
app.add_typer(data.app, name="data")
app.command("list")(listing.list_builtins)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"heron-bench {__version__}")
        raise typer.Exit


@app.callback()
def describe(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Find out where backdoor detectors for text classifiers fail.

    Example: heron-bench run demo
    """


def _require_posix() -> None:
    if platform.system() == "Windows":
        raise InputError(
            "heron-bench does not run on Windows itself. Install and run it in WSL, the Windows "
            "Subsystem for Linux: https://learn.microsoft.com/windows/wsl/install"
        )


def _treat_termination_as_ctrl_c() -> None:
    for number in signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, signal.default_int_handler)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # For terminals that lack a character.
    quieten_libraries()
    logging.getLogger("heron_bench").addHandler(Warnings())
    try:
        _require_posix()
        _treat_termination_as_ctrl_c()
        with reporting_a_full_disk("writing a file"):
            app(prog_name="heron-bench")
    except (InputError, HarnessError, OSError) as error:
        say(error, "Error: ", "bold red")
        for line in "\n".join(getattr(error, "__notes__", ())).splitlines():
            print(printable(line), file=sys.stderr)
        is_input = isinstance(error, InputError | FileExistsError | NotADirectoryError)
        sys.exit(2 if is_input else 1)
