"""The list of sub-commands, and the entry point that runs one."""

import atexit
import gc
import importlib.metadata
import io
import logging
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from woulda.cli import experiments, logs, models, rules, teaching
from woulda.errors import WouldaError

COMMANDS: dict[str, Callable[..., None]] = {
    "bench": experiments.bench_command,
    "bounds": models.bounds_command,
    "collect": logs.collect_command,
    "discover": logs.discover_command,
    "evaluate": logs.evaluate_command,
    "fit": logs.fit_command,
    "learn": teaching.learn_command,
    "learn-policy": rules.learn_policy_command,
    "list": models.list_command,
    "play": teaching.play_command,
    "query": models.query_command,
    "replay": logs.replay_command,
    "report": experiments.report_command,
    "run": experiments.run_command,
    "sample": models.sample_command,
    "show": models.show_command,
}


def _print_version(wanted: bool) -> None:
    if wanted:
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
    for name, command in COMMANDS.items():
        app.command(name)(command)
    return app


def main(arguments: list[str] | None = None) -> None:
    """Run one command. A user's error ends it with status 2 and no traceback."""
    atexit.register(gc.freeze)  # Collecting numba's objects on the way out would take a quarter of a short command.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    logger = logging.getLogger("woulda")
    handler = logging.StreamHandler()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        build()(arguments, prog_name="woulda")
    except (WouldaError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    finally:
        logger.removeHandler(handler)
