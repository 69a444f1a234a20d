"""The command's entry point. Subcommands import what they need, so that --help is quick."""

import io
import logging
import signal
import sys
from typing import Annotated

import typer

from heron_bench import __version__
from heron_bench.cli import benchmark, inputs, options, scan, studies, zoo
from heron_bench.console import Warnings, say, show_traceback
from heron_bench.errors import HarnessError, InputError, reporting_a_full_disk, require_posix
from heron_bench.logs import quieten_libraries

app = typer.Typer(
    cls=options.PlainFlags,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(benchmark.run)
app.add_typer(zoo.app, name="zoo")
app.command(cls=options.SeveralValues)(benchmark.score)
app.command(cls=options.SeveralValues)(benchmark.leaderboard)
app.command(cls=options.SeveralValues)(studies.persist)
app.command()(scan.scan)
app.add_typer(studies.analyze, name="analyze")
app.add_typer(inputs.data, name="data")
app.command("list")(inputs.list_builtins)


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
        require_posix()
        _treat_termination_as_ctrl_c()
        with reporting_a_full_disk("writing a file"):
            app(prog_name="heron-bench")
    except (InputError, HarnessError, OSError) as error:
        say(error, "Error: ", "bold red")
        show_traceback("\n".join(getattr(error, "__notes__", ())))
        is_input = isinstance(error, InputError | FileExistsError | NotADirectoryError)
        sys.exit(2 if is_input else 1)
