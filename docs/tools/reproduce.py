"""Run the studies of docs/reproductions.md, and rewrite its tables from their output.

    python docs/tools/reproduce.py [STUDY ...] [--runs N] [--steps N]

A table stands between `<!-- measured: STUDY -->` and `<!-- end -->`. The page is saved after each study.
"""

import argparse
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import polars as pl

from woulda._base import printing as tables
from woulda.experiments import studies
from woulda.experiments.results.measurements import Measurements
from woulda.experiments.results.tables import readable

PAGE = Path(__file__).parents[1] / "reproductions.md"
MEASURED = re.compile(r"(?s)(<!-- measured: (?P<study>[\w-]+) -->\n).*?(?=<!-- end -->)")


def measure(study: str, sizes: list[str]) -> str:
    """A study's table from a fresh run, and below it the command, the time taken and the sources."""
    started = _processor_time()
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "woulda", "run", study, *sizes, "--out", folder, "--json"]
        printed = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
        seconds = _processor_time() - started
        table, notes = (
            _race(Measurements.load(Path(folder))) if studies.files()[study].suffix == ".toml" else _script(printed)
        )
    first = pl.col(table.columns[0])
    table = table.with_columns(pl.when(first.ne_missing(first.shift())).then(first))
    machine = f"{os.cpu_count()} cores ({platform.system()}, {platform.machine()})"
    ran = f"From `{' '.join(['woulda run', study, *sizes])}`, in {seconds:.0f} s of CPU time on {machine}."
    return "\n" + tables.to_markdown(table) + "\n" + "\n".join([ran, *notes]) + "\n\n"


def _processor_time() -> float:
    """That of the finished commands and their workers. Unlike the clock's, it does not grow with the machine's load."""
    times = os.times()
    return times.children_user + times.children_system


def _race(results: Measurements) -> tuple[pl.DataFrame, list[str]]:
    runs = " or ".join(f"{count:,}" for count in sorted({cell.runs for cell in results.cells}))
    steps = sorted({cell.steps for cell in results.cells})
    length = " to ".join(f"{count:,}" for count in dict.fromkeys([steps[0], steps[-1]]))
    sources = results.sources(results.cells)
    notes = [f"Means of {runs} runs of {length} steps.", *(f"Published: {source}." for source in sources)]
    table = readable(results)
    return table.drop({"reward"} & {*table.columns[3:]}), notes + ["Some agents were left out."] * bool(
        results.notes.skipped
    )


def _script(printed: bytes) -> tuple[pl.DataFrame, list[str]]:
    return tables.frame(json.loads(printed)), []


def main() -> None:
    """Run the studies that are named, or else all that the page has a place for."""
    known = [found["study"] for found in MEASURED.finditer(PAGE.read_text(encoding="utf-8"))]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("studies", nargs="*", metavar="STUDY", help=", ".join(known))
    parser.add_argument("--runs")
    parser.add_argument("--steps")
    given = parser.parse_args()
    if unknown := set(given.studies) - set(known):
        parser.error(f"the page has no table for {', '.join(sorted(unknown))}")
    sizes = [word for key in ("runs", "steps") if getattr(given, key) for word in (f"--{key}", getattr(given, key))]
    for study in given.studies or known:
        print(f"Running {study}", file=sys.stderr)
        _save(study, measure(study, sizes))


def _save(study: str, text: str) -> None:
    page = PAGE.read_text(encoding="utf-8")
    PAGE.write_text(
        MEASURED.sub(lambda old: old[1] + text if old["study"] == study else old[0], page), encoding="utf-8"
    )


if __name__ == "__main__":
    main()
