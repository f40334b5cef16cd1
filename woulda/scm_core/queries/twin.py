"""A question in the form that every method takes: variables to describe, and variables whose values are known."""

from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np

from woulda._base.arrays import Array
from woulda.errors import WouldaError
from woulda.scm_core.finite.network import Network
from woulda.scm_core.language.evaluator import Evaluator
from woulda.scm_core.language.expression import COMPARISONS, Expr, constant
from woulda.scm_core.language.labels import is_text
from woulda.scm_core.model import SCM, UNKNOWN
from woulda.scm_core.queries.posterior import rounding
from woulda.scm_core.queries.text import Question, read_conditions, read_settings
from woulda.scm_core.queries.worlds import World, Worlds, origin
from woulda.scm_core.system import PROBE_ROWS, QUERY, System, blame, probe_noise

_LOGICAL = (*COMPARISONS, "and", "or", "not")


class Twin:
    """One `system` for all the worlds of a question, pruned to what the question needs.

    `targets` are the variables whose distribution is asked for, or the terms of a mean, or the subject of a variance.
    `event` is the variable that says whether all of the question's events happen. `observed` holds the evidence, of
    which `assumed` names the model's own. `kind` is "P", "E" or "Var", or "rows" for a sample of the targets.
    """

    def __init__(self, scm: SCM, question: Question) -> None:
        self.scm, self.kind = scm, question.kind
        self.targets: list[str] = []
        self.domains: list[Array | None] = []  # each target's values in the model, where it is a finite variable
        self.observed: dict[str, Any] = {}
        self._worlds, self._added = Worlds(scm, " ".join([*question.targets, *question.conditions])), dict[str, Expr]()
        for evidence in scm.evidence:
            self._observe(self._worlds.factual, *read_conditions(evidence))
        self.assumed = list(self.observed)
        world = self._worlds.world(self._worlds.factual, scm.interventions)
        world = self._observe(world, question.settings, question.conditions)
        events = [event for text in question.targets if (event := self._aim(text, world))]
        self.event = self._name(Expr("and", tuple(events)) if events[1:] else events[0]) if events else None
        self.asked = [*self.targets, *([self.event] if self.event else [])]
        self._prune([*self.asked, *self.observed])
        self._check()

    @cached_property
    def network(self) -> Network:
        """The model's tables, with those of the copies and of the question's own variables."""
        base = self.scm.network
        added = Network(
            self._own, {name: base.values[name] for name in self._own.inputs if name in base.values}, self.probe
        )
        added.nodes = {**base.nodes, **{name: node for name, node in added.nodes.items() if node.kind != "input"}}
        added.values = {**base.values, **added.values}
        return added

    @cached_property
    def sites(self) -> Counter[str]:
        """The site of each draw, and in how many worlds it acts."""
        return Counter(site for expr in self.system.equations.values() for site in expr.sites)

    def _observe(self, outer: World, settings: list[str], conditions: list[str]) -> World:
        world = self._worlds.world(outer, read_settings(settings))
        for text in conditions:
            condition = self._worlds.read(text, world)
            if self._worlds.values_of(text) is not None or condition.op not in (*_LOGICAL, "constant", "&", "|"):
                raise WouldaError(f"The condition {text!r:.80} gives no value. Write one such as X=1 or X > 0.")
            for part in condition.args if condition.op == "and" else [condition]:
                subject, value = (
                    sorted(part.args, key=lambda arg: arg.op == "constant") if part.op == "==" else (part,) * 2
                )
                if part.op != "==" or value.op != "constant" or value.value.ndim > 1:
                    subject, value = Expr("not", (self._tolerant(part),)), constant(0)
                elif subject.op == "name" and self.observed.get(subject.value) == value.value[0]:
                    continue
                self.observed[self._name(subject, self.observed)] = value.value[0]
        return world

    def _aim(self, text: str, world: World) -> Expr | None:
        """Add a target, or return an event."""
        expr = self._tolerant(self._worlds.read(text, world))
        if self.kind == "P" and expr.op in _LOGICAL:
            return expr
        for term in expr.args if self.kind == "E" and expr.op == "+" else [expr]:  # A sum has too many values.
            self.targets.append(self._name(term, self.targets))
            self.domains.append(self._worlds.values_of(text) if term is expr else None)
        return None

    def _tolerant(self, expr: Expr) -> Expr:
        """`expr`, in which fractions that differ only by rounding are equal."""

        def rule(part: Expr) -> Expr:
            if part.op not in ("==", "!="):
                return part
            examples = {name: self.scm.probe[origin(name)] for name in part.names}
            evaluator = Evaluator(examples, PROBE_ROWS, probe_noise, lenient=True)
            with blame(QUERY):
                kinds = {evaluator.result(arg).dtype.kind for arg in part.args}
            if "f" not in kinds or "U" in kinds or any(each.op == "abs" for each in part.walk()):
                return part
            gap = Expr("abs", (Expr("+", (part.args[0], Expr("neg", part.args[1:]))),))
            causes = (self.scm.probe[name] for name in self.scm.system.ancestors(map(origin, part.names)))
            largest = max((np.abs(each).max() for each in causes if each.dtype.kind == "f"), default=0)
            size, errors = Expr("abs", part.args[1:]), rounding(min(float(largest), 1.0) or 1.0)
            rooms = (Expr("+", (constant(fixed), Expr("*", (constant(share), size)))) for fixed, share in errors)
            return Expr("<=" if part.op == "==" else ">", (gap, Expr("min", tuple(rooms))))

        return expr.rewrite(rule)

    def _name(self, expr: Expr, taken: Iterable[str] = ()) -> str:
        if expr.op == "name" and expr.value not in taken:
            return str(expr.value)
        name = f"{QUERY}@{len(self._added)} "
        self._added[name] = expr
        return name

    def _prune(self, wanted: list[str]) -> None:
        base, copies = self.scm.system, self._worlds.copies
        found: dict[str, Expr] = {}
        while wanted:
            name = wanted.pop()
            if name not in found:
                known = base.equations.get(name) or self._added.get(name)
                found[name] = known or copies[name][0].substitute(copies[name][1])
                wanted += found[name].names
        own = {name: found[name] for name in (*copies, *self._added) if name in found}
        labels = {name: values for name, values in self.scm.network.values.items() if is_text(values)}
        listed = {**labels, **base.declared}  # A copy keeps even those labels that it cannot reach.
        self._own = System(own, {n: listed[origin(n)] for n in own if n in copies and origin(n) in listed})
        shared = {name: expr for name, expr in base.equations.items() if name in found}
        self.system = System(shared | self._own.equations, {**base.declared, **self._own.declared})
        self.probe = self._own.probe(self.scm.probe, lenient=True)

    def _check(self) -> None:
        for name in [*self.observed, *(self.asked if self.kind != "rows" else ())]:
            if self.probe[name].ndim > 1:
                raise WouldaError("The query is about a whole list. Ask about one item of it, such as V[0].")
        for name, value in self.observed.items():
            if (self.probe[name].dtype.kind == "U") != isinstance(value, str):
                raise WouldaError(f"The condition on {origin(name)} compares a label with a number. Use one kind.")
        for name in self.targets if self.kind in ("E", "Var") else ():
            if self.probe[name].dtype.kind == "U":
                raise WouldaError(
                    f"{self.kind}[...] needs numbers, but gets labels. Ask for their distribution: P(...)."
                )
        if self.scm.coupling == UNKNOWN and any(count > 1 and "@" not in site for site, count in self.sites.items()):
            self.scm.require_coupling()
