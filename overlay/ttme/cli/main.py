"""The `ttme` command."""

import os
import sys
from importlib import import_module
from typing import Annotated

from typer import Exit, Option, Typer

from ttme.cli.output import prepare_streams
from ttme.exceptions import TtmeError
from ttme.utils.log import configure_logging, logger

COMMANDS = "run study show export verify rerun probe compare report ideas bootstrap audit doctor"

app = Typer(
    help="Test-Time Memory Evolution on TTT-Discover and ThetaEvolve.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(import_module("importlib.metadata").version("ttme"))
        raise Exit


VersionOption = Annotated[bool, Option("--version", help="Print the version.", callback=_print_version, is_eager=True)]


@app.callback()
def _parse_global_options(version: VersionOption = False) -> None:
    pass


for name in COMMANDS.split():
    app.command(name)(getattr(import_module(f"ttme.cli.{name}"), f"handle_{name}"))


def main() -> None:
    prepare_streams()
    configure_logging()
    try:
        app(prog_name="ttme")
    except TtmeError as error:
        logger.error(f"{error}")
        sys.exit(error.exit_code)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # the flush at exit would fail again
        logger.error(f"{error.filename or 'an input or output operation failed'}: {error.strerror or error}.")
        sys.exit(1)
