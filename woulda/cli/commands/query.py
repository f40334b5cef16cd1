"""`woulda query`."""

import json
from typing import Annotated

import typer

from woulda.cli.commands import Model, Set, parse_assignments


def command(
    model: Model,
    query: Annotated[str, typer.Argument(help='Such as "P(Y=1 | do(X=0))" or "E[Y[X=1] - Y[X=0] | X=1]".')],
    assignments: Set = None,
    steps: Annotated[int | None, typer.Option(help="Unroll a sequential model: V becomes V_0, V_1...")] = None,
    samples: Annotated[int, typer.Option(help="How many draws, where no exact method applies.")] = 100_000,
    seed: Annotated[int, typer.Option(min=0, help="Of those draws.")] = 0,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON: value, stderr and method.")] = False,
) -> None:
    """Ask a model for a probability, a distribution, a mean or a variance."""
    from woulda.envs.sources import open_model
    from woulda.scm_core.queries.answer import outcome_text
    from woulda.scm_core.queries.asking import ask

    scm, _ = open_model(model, parse_assignments(assignments))
    answer = ask(scm if steps is None else scm.unroll(steps), query, samples, seed, once=True)
    value = answer.value
    if isinstance(value, dict):
        value = {outcome_text(outcome): chance for outcome, chance in value.items()}
    print(json.dumps({"value": value, "stderr": answer.stderr, "method": answer.method}) if as_json else answer)
