"""Running a study that is a script. See `woulda.experiments.studies`."""

import importlib
import inspect
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import polars as pl

from woulda._base import printing as tables
from woulda._base import style
from woulda._base.files import read_text, validate
from woulda._base.saving import write_whole
from woulda.errors import WouldaError
from woulda.experiments import studies
from woulda.experiments.results.cell import version
from woulda.experiments.results.ledger import refuse_strangers
from woulda.experiments.results.store import locked
from woulda.experiments.runner.experiment import Part


def run_script(name: str, out: Path | None, replace: bool, jobs: int | None, **sizes: int | None) -> studies.Findings:
    """Call a script's `study` with the sizes that were given and that it takes, and keep its findings in `out`."""
    module = importlib.import_module(f"{studies.__name__}.{studies.files()[name].stem}")
    study: Callable[..., studies.Findings] = module.study
    defaults = {key: parameter.default for key, parameter in inspect.signature(study).parameters.items()}
    given = {key: value for key, value in sizes.items() if value is not None}
    validate(Part, {"agents": [name], **given}, name)
    settings: dict[str, Any] = {key: given.get(key, defaults[key]) for key in sizes if key in defaults}
    workers = {"jobs": jobs} if "jobs" in defaults and jobs is not None else {}
    if out is None:
        return study(**settings, **workers)
    record = json.dumps({"study": name, **settings, "woulda": version("woulda")})
    with locked(out):
        refuse_strangers(out, "study.json")
        if (out / "study.json").exists() and (earlier := read_text(out / "study.json")) != record and not replace:
            raise WouldaError(f"{out} holds a different experiment, {earlier}. Choose another folder, or --replace.")
        findings = study(**settings, **workers)
        write_whole(out / "study.json", record.encode())
        for title, finding in findings.items():
            if isinstance(finding, pl.DataFrame):
                tables.export(finding, out / f"{title}.csv")
            else:
                style.save(finding, out / f"{title}.png")
    return findings
