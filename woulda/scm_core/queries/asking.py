"""From the text of a query to its answer, by the best method that applies."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from woulda.errors import WouldaError, whole
from woulda.scm_core.language.expression import constant
from woulda.scm_core.language.spelling import quoted
from woulda.scm_core.model import SCM
from woulda.scm_core.noise import resolve_seed
from woulda.scm_core.queries.answer import Answer
from woulda.scm_core.queries.exact import eliminate
from woulda.scm_core.queries.gaussian import closed_form
from woulda.scm_core.queries.plain import answer_plainly
from woulda.scm_core.queries.sampled import estimate
from woulda.scm_core.queries.text import Question, read_question
from woulda.scm_core.queries.twin import Twin

MAX_SAMPLES = 20_000_000


def ask(scm: SCM, text: str, samples: int, seed: int | None, once: bool = False) -> Answer:
    """Answer exactly where that is possible, and otherwise from `samples` weighted draws.

    A process that asks only `once` is not repaid for loading a kernel.
    """
    scm.require_one_step("Query")
    samples = whole("samples", samples, MAX_SAMPLES)
    question = read_question(text)
    if not (once or scm.evidence) and (answer := answer_plainly(scm.network, question)):
        return answer
    twin = Twin(scm, question)
    return eliminate(twin) or closed_form(twin) or estimate(twin, samples, resolve_seed(seed))


def abduct(scm: SCM, evidence: str | Mapping[str, Any]) -> SCM:
    """The model with more evidence, which holds after any interventions that it already has."""
    if isinstance(evidence, Mapping):
        evidence = ", ".join(f"{quoted(str(name))}={constant(to).value[0].tolist()!r}" for name, to in evidence.items())
    if not isinstance(evidence, str) or not evidence.strip():
        raise WouldaError(f'Evidence is text such as "X=1, Y > 0", or a dict of values, not {evidence!r:.60}.')
    if any(map(callable, scm.interventions.values())):
        raise WouldaError("Evidence cannot follow an intervention that is a Python function. Call abduct first.")
    settings = "".join(f"do({quoted(name)}={to}), " for name, to in scm.interventions.items())
    posterior = dataclasses.replace(scm, evidence=(*scm.evidence, settings + evidence))
    ask(posterior, "E[0]", 10_000, 0)  # It refuses evidence of probability zero.
    return posterior


def check_evidence(scm: SCM) -> None:
    """Refuse a model whose evidence or interventions cannot be read."""
    scm.require_one_step("Give evidence to")
    if not scm.evidence or not all(isinstance(each, str) for each in scm.evidence):
        raise WouldaError('evidence must list conditions, such as "X=1". With none, put interventions in [equations].')
    Twin(scm, Question("rows", [], [], []))
