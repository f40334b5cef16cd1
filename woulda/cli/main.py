"""The `woulda` command. Each module in `commands/` is one sub-command: its function `command`, named after the file."""

import atexit
import gc
import importlib
import importlib.metadata
import io
import logging
import pkgutil
import sys
from typing import Annotated

import typer

from woulda.cli import commands
from woulda.errors import WouldaError


def _print_version(asked: bool) -> None:
    if asked:
        print(f"woulda {importlib.metadata.version('woulda')}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version and exit.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    pass


def build() -> typer.Typer:
    """The application, with every sub-command."""
    app = typer.Typer(
        help="Causal bandits and causal reinforcement learning on one structural causal model.",
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
    )
    app.callback()(_options)
    for module in pkgutil.iter_modules(commands.__path__):
        app.command(module.name)(importlib.import_module(f"{commands.__name__}.{module.name}").command)
    return app


def main(arguments: list[str] | None = None) -> None:
    """Run one command. A user's error ends it with status 2 and no traceback."""
    atexit.register(gc.freeze)  # Collecting numba's objects on the way out would take a quarter of a short command.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    logger = logging.getLogger("woulda")
    logger.addHandler(handler := logging.StreamHandler())
    logger.setLevel(logging.INFO)
    try:
        build()(arguments, prog_name="woulda")
    except (WouldaError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    finally:
        logger.removeHandler(handler)
