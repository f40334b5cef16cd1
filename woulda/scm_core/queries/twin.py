"""A query's worlds as one system: the twin network of Balke and Pearl (1994), for any number of worlds.

A variable is copied only into the worlds that can change it. Its copies keep their draws' sites, and so their noise.
"""

import copy
import json
import keyword
import re
from collections import ChainMap, Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from woulda._base.arrays import Array
from woulda._base.limits import MAX_TABLE_NUMBERS
from woulda.errors import WouldaError, suggest
from woulda.scm_core.base import UNKNOWN, BaseSCM, by_position, simplify
from woulda.scm_core.finite.network import Network
from woulda.scm_core.inversion.posterior import rounding
from woulda.scm_core.language.evaluator import Evaluator
from woulda.scm_core.language.expression import COMPARISONS, Equation, Expr, constant, variable
from woulda.scm_core.language.labels import is_text, position
from woulda.scm_core.language.parser import NAME, STRING, from_function, parse
from woulda.scm_core.queries.syntax import ASSIGNMENT, Query, closing, read_conditions, read_settings, split
from woulda.scm_core.system import PROBE_ROWS, QUERY, System, blame, probe_noise
from woulda.scm_core.transforms import settable, setting

_NUMBERS_A_COPY = 64  # the memory of one variable's equation in one world
_LOGICAL = (*COMPARISONS, "and", "or", "not")

_TOKEN = re.compile(rf"{STRING}|\d[\w.]*+|(?P<name>{NAME})(?P<opens>\s*+[(\[])?|[<>=!]=|[=()]")
_WORLD = re.compile(rf"\[\s*+(?:{NAME})\s*+=(?!=)[^][]*+")
_SIMPLE = re.compile(rf"\s*+(?P<name>{NAME})\s*+(?:==\s*+(?P<number>-?(?:0|[1-9][0-9]{{0,15}})(?:\.[0-9]++)?))?")
_BARE_LABEL = re.compile(r"\s*+(?P<sign>[<>=!]=?)\s*+(?P<label>[\w.]++)(?!\s*[(\[])")


def origin(name: str) -> str:
    """The model's variable that a copy is made from."""
    return name.partition("@")[0]


class _Copy(NamedTuple):
    """A variable in another world: its equation, and what stands for its parents there."""

    equation: Expr
    parents: dict[str, Expr]


@dataclass(eq=False)
class _World:
    """Some `settings`, and what stands for each variable that they change: a copy, or a constant."""

    settings: Mapping[str, Expr]
    changed: dict[str, Expr] = field(default_factory=dict)


class _Worlds:
    """Reads a query's expressions into expressions over the model's variables and their copies."""

    def __init__(self, scm: BaseSCM, text: str) -> None:
        self.scm = scm
        self.values = scm.choices
        self._require_room(len(set(_WORLD.findall(text))))  # before any is built
        self.copies: dict[str, _Copy] = {}
        self.factual = _World({})
        self._worlds = {frozenset[tuple[str, Expr]](): self.factual}
        self.settings: list[tuple[str, Equation]] = []  # those of every world, as they were written
        self._references: dict[str, Expr] = {}  # what each `Y[X=1]` stands for, by a made-up name
        self._known: dict[object, Expr] = {}  # Equal settings and copies are one object.

    def world(self, outer: _World, settings: Mapping[str, Equation]) -> _World:
        """The world in which `settings` are made on top of those of `outer`."""
        self.settings += settings.items()
        merged = {**outer.settings, **{name: self._setting(name, to, outer) for name, to in settings.items()}}
        key = frozenset(merged.items())
        if key not in self._worlds:
            self._require_room(len(self._worlds))
            self._worlds[key] = self._build(merged)
        return self._worlds[key]

    def read(self, text: str, world: _World) -> Expr:
        """An expression in one world, except where brackets name another."""
        if text in self.scm.constants and self.scm.constant_expressions[text].value.ndim > 1:
            raise WouldaError(f"{text!r} is a table of constants, not a variable. {suggest(text, self.scm.observed)}")
        expr = self._parse(text, world, f"{QUERY}@{text}")
        return expr.substitute(ChainMap(world.changed, self._references))

    def equality(self, name: str, value: object, world: _World) -> Expr:
        """The condition that a variable has this value in one world. A label such as "1" may be given as a number."""
        self._require_variable(name)
        if name in self.values and is_text(self.values[name]):
            value = str(value)
        return self._check_comparison(Expr("==", (variable(name), constant(value)))).substitute(world.changed)

    def values_of(self, text: str) -> Array | None:
        """All values of the variable that `text` names, in whatever world."""
        match = re.fullmatch(rf"(?P<name>{NAME})(?P<world>\s*\[.*\])?", text, re.DOTALL)
        if not match or (match["world"] and closing(text, match.end("name")) < len(text) - 1):
            return None
        return self.values.get(match["name"].strip("`"))

    def _require_room(self, worlds: int) -> None:
        room = MAX_TABLE_NUMBERS // _NUMBERS_A_COPY
        if worlds * len(self.scm.system.equations) > room:
            raise WouldaError(f"The query's worlds hold over {room:,} variables. Ask about fewer.")

    def _build(self, settings: Mapping[str, Expr]) -> _World:
        equations = dict(self.scm.system.equations)
        for name, to in settings.items():
            if name in to.names:  # do(X=X + 1) shifts the value that X would have taken.
                equations[f"{name}@natural"] = equations[name]
            equations[name] = to.substitute({name: variable(f"{name}@natural")})
        world = _World(settings)
        stand_ins = ChainMap(world.changed, self._references)
        for name, expr in System(equations, {}).equations.items():
            parents = {parent: stand_ins[parent] for parent in expr.names if parent in stand_ins}
            own = name.removesuffix("@natural")
            if name in settings and expr.op == "constant":
                world.changed[name] = expr
            elif parents or name in settings:
                key = own, settings.get(name), *parents.items()
                if key not in self._known:
                    self._known[key] = variable(f"{own}@{len(self.copies)}")
                    self.copies[self._known[key].value] = _Copy(expr, parents)
                world.changed[name] = self._known[key]
            elif own != name:
                world.changed[name] = self._known.setdefault(own, variable(own))
        return world

    def _setting(self, name: str, to: Equation, outer: _World) -> Expr:
        """The expression that sets a variable, in a world that is made on top of `outer`."""
        known = self.values.get(name)
        to = setting(self.scm, name, to)
        if callable(to):
            expr = from_function(to, self.scm.constants)
            self._require_names(expr)
        else:
            expr = self._parse(str(to), outer, f"{name}@set to {''.join(str(to).split())}")
        if expr.op != "constant":
            expr = expr if known is None else Expr("listed", (by_position(expr, known),), known)
            earlier = outer.settings.get(name) if name in expr.names else None  # A shift starts from it.
            key = name, to if callable(to) else "".join(str(to).split()), expr.names, earlier
            return self._known.setdefault(key, expr.substitute({name: earlier}) if earlier else expr)
        expr = constant(settable(self.scm, name, expr.value[0].tolist()))
        return self._known.setdefault((name, expr.value.tobytes()), expr)

    def _parse(self, text: str, world: _World, owner: str) -> Expr:
        """The tree of an expression whose bare names are still the model's own."""
        python = self._as_python(text, world)
        simple = _SIMPLE.fullmatch(python)  # Most parts are, and a query may have thousands.
        if simple and self._is_variable(simple["name"].strip("`")):
            subject = variable(simple["name"].strip("`"))
            if not simple["number"]:
                return subject
            return self._check_comparison(Expr("==", (subject, constant(json.loads(simple["number"])))))
        try:
            expr = parse(python, owner)
        except WouldaError as error:
            raise WouldaError(f"In {text!r:.80}: {error}") from None
        self._require_names(expr)
        expr = simplify(expr.substitute(self.scm.constant_expressions), {}).rewrite(self._check_comparison)
        declared = self.scm.system.declared
        return simplify(expr, {name: declared[origin(name)] for name in expr.names if origin(name) in declared})

    def _as_python(self, text: str, world: _World) -> str:
        """Give each `Y[X=1]` a name, double each `=` that compares, and put quotes around bare labels."""
        pieces = []
        at = 0
        calls = [False]  # for each open bracket: whether it holds a function's arguments
        while match := _TOKEN.search(text, at):
            pieces.append(text[at : match.start()])
            piece = match[0]
            at = match.end()
            name = (match["name"] or "").strip("`")
            if piece[-1] == "(":
                if name == "do":
                    raise WouldaError("do(...) goes after the bar, as a condition of its own: P(Y=1 | do(X=1), Z=0).")
                calls.append(bool(name) and not keyword.iskeyword(name))
            elif piece == ")" and len(calls) > 1:
                calls.pop()
            elif piece == "=" and not calls[-1]:
                piece = "=="
            elif name and piece[-1] == "[" and ASSIGNMENT.match(text, at):
                end = closing(text, at - 1)
                settings = read_settings(split(text[at:end], ","))
                piece = self._refer(name, self.world(world, settings))
                at = end + 1
            bare = name in self.values and is_text(self.values[name]) and _BARE_LABEL.match(text, at)
            if bare and (bare["label"] in self.values[name] or not self._exists(bare["label"])):
                sign = "==" if bare["sign"] == "=" else bare["sign"]
                piece = f"{piece} {sign} {bare['label']!r}"
                at = bare.end()
            pieces.append(piece)
        return "".join([*pieces, text[at:]])

    def _refer(self, name: str, world: _World) -> str:
        """The text that stands for a variable in another world."""
        self._require_variable(name)
        stand_in = world.changed.get(name) or self._known.setdefault(name, variable(name))
        reference = f"{name}@in {id(stand_in)}"
        self._references[reference] = stand_in
        return f" `{reference}` "

    def _exists(self, name: str) -> bool:
        return self._is_variable(name) or name in self.scm.constants

    def _is_variable(self, name: str) -> bool:
        return name in self.scm.system.equations or name in self._references

    def _require_variable(self, name: str) -> None:
        if name not in self.scm.system.equations:
            raise WouldaError(f"{name!r} is not a variable. {suggest(name, self.scm.system.equations)}")

    def _require_names(self, expr: Expr) -> None:
        for name in expr.names:
            if not self._exists(name):
                is_label = any(is_text(known) and name in known for known in self.values.values())
                remedy = "Put the label in quotes." if is_label else suggest(name, self.scm.system.equations)
                raise WouldaError(f"{name!r} is not a variable. {remedy}")

    def _check_comparison(self, expr: Expr) -> Expr:
        """Refuse a test for a value that the variable never has: it is likelier a slip than a question."""
        if expr.op not in COMPARISONS:
            return expr
        if fitted := self.scm.fitted:
            for one, other in (expr.args, expr.args[::-1]):
                if one.op == "name" and origin(one.value) in (*fitted.dates, *fitted.times) and other.op == "constant":
                    days = constant(fitted.as_held(origin(one.value), other.value[0].tolist()))
                    expr = expr.over(*(days if side is other else side for side in expr.args))
        for one, other in (expr.args, expr.args[::-1]):
            known = self.values.get(origin(one.value)) if one.op == "name" and other.op == "constant" else None
            if known is not None and (is_text(known) or expr.op in ("==", "!=")):
                position(origin(one.value), known, other.value[0].tolist())
        return expr


class TwinNetwork:
    """One `system` for all the worlds of a query, pruned to what the query needs.

    `targets` are the variables whose distribution is asked for, or the terms of a mean, or the subject of a variance.
    `event` is the variable that says whether all of the query's events happen, and `queried` lists both. `observed`
    holds the evidence, of which `assumed` names the model's own. `kind` is "P", "E" or "Var", or "rows" for a sample
    of the targets.
    """

    def __init__(self, scm: BaseSCM, query: Query) -> None:
        self.scm = scm
        self.kind = query.kind
        self.is_rewritten = False
        self.targets: list[str] = []
        self.domains: list[Array | None] = []  # each target's values in the model, where it is a finite variable
        self.observed: dict[str, Any] = {}
        self._worlds = _Worlds(scm, " ".join([*query.targets, *query.conditions]))
        self.settings = self._worlds.settings
        self._added: dict[str, Expr] = {}  # the query's own variables

        self._observe_model_evidence()
        self.assumed = list(self.observed)
        world = self._worlds.world(self._worlds.factual, scm.interventions)
        world = self._worlds.world(world, read_settings(query.settings))
        self._observe_conditions(query.conditions, world)
        self.event = self._read_targets(query.targets, world)
        self.queried = [*self.targets, self.event] if self.event else self.targets
        self._prune([*self.queried, *self.observed])
        self._check()

    @cached_property
    def network(self) -> Network:
        """The model's tables, with those of the copies and of the query's own variables."""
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

    def rewritten(self, system: System, targets: list[str], all_counts: bool = False) -> Self:
        """The same question of another system that has the same answer. `all_counts` is as in `Network`."""
        twin = copy.copy(self)
        vars(twin).pop("sites", None)
        twin.is_rewritten = True
        twin.targets = targets
        twin.queried = [*targets, self.event] if self.event else targets
        needed = system.ancestors([*twin.queried, *self.observed])
        twin.system = System({name: system.equations[name] for name in needed}, system.declared)
        twin.probe = twin.system.probe(self.probe, lenient=True)
        twin.network = Network(twin.system, {}, twin.probe, all_counts=all_counts)
        return twin

    def _observe_model_evidence(self) -> None:
        worlds = self._worlds
        for evidence in self.scm.evidence:
            if isinstance(evidence, str):
                settings, conditions = read_conditions(evidence)
                self._observe_conditions(conditions, worlds.world(worlds.factual, read_settings(settings)))
            else:
                world = worlds.world(worlds.factual, evidence.interventions)
                for name, value in evidence.values.items():
                    self._observe(worlds.equality(name, value, world))

    def _observe_conditions(self, conditions: Iterable[str], world: _World) -> None:
        for text in conditions:
            condition = self._worlds.read(text, world)
            if self._worlds.values_of(text) is not None or condition.op not in (*_LOGICAL, "constant", "&", "|"):
                raise WouldaError(f"The condition {text!r:.80} gives no value. Write one such as X=1 or X > 0.")
            for part in condition.args if condition.op == "and" else [condition]:
                self._observe(part)

    def _observe(self, condition: Expr) -> None:
        """Record the value that an equality gives. Any other condition becomes a variable that is 0 where it holds."""
        if condition.op == "==":
            subject, other = sorted(condition.args, key=lambda arg: arg.op == "constant")
            if other.op == "constant" and other.value.ndim == 1:
                is_repeated = subject.op == "name" and self.observed.get(subject.value) == other.value[0]
                if not is_repeated:
                    self.observed[self._name(subject, self.observed)] = other.value[0]
                return
        fails = Expr("not", (self._tolerant(condition),))
        self.observed[self._name(fails)] = np.int64(0)

    def _read_targets(self, texts: Iterable[str], world: _World) -> str | None:
        """Add the targets, and return the variable that says whether all events happen, if there are any."""
        events = []
        for text in texts:
            expr = self._tolerant(self._worlds.read(text, world))
            if self.kind == "P" and expr.op in _LOGICAL:
                events.append(expr)
            elif self.kind == "E" and expr.op == "+":  # Each term has far fewer values than the sum.
                for term in expr.args:
                    self._add_target(term, None)
            else:
                self._add_target(expr, self._worlds.values_of(text))
        if not events:
            return None
        return self._name(events[0] if len(events) == 1 else Expr("and", tuple(events)))

    def _add_target(self, expr: Expr, domain: Array | None) -> None:
        self.targets.append(self._name(expr, self.targets))
        self.domains.append(domain)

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
            left, right = part.args
            gap = Expr("abs", (Expr("+", (left, Expr("neg", (right,)))),))
            causes = (self.scm.probe[name] for name in self.scm.system.ancestors(map(origin, part.names)))
            largest = max((np.abs(each).max() for each in causes if each.dtype.kind == "f"), default=0)
            size = Expr("abs", (right,))
            errors = rounding(min(float(largest), 1.0) or 1.0)
            rooms = (Expr("+", (constant(fixed), Expr("*", (constant(share), size)))) for fixed, share in errors)
            return Expr("<=" if part.op == "==" else ">", (gap, Expr("min", tuple(rooms))))

        return expr.rewrite(rule)

    def _name(self, expr: Expr, taken: Collection[str] = ()) -> str:
        """A variable that holds `expr`, and is not yet `taken`."""
        if expr.op == "name" and expr.value not in taken:
            return str(expr.value)
        name = f"{QUERY}@{len(self._added)} "
        self._added[name] = expr
        return name

    def _prune(self, wanted: list[str]) -> None:
        """Build the system of the `wanted` variables and their ancestors."""
        base = self.scm.system
        copies = self._worlds.copies
        found: dict[str, Expr] = {}
        while wanted:
            name = wanted.pop()
            if name not in found:
                known = base.equations.get(name) or self._added.get(name)
                found[name] = known or copies[name].equation.substitute(copies[name].parents)
                wanted += found[name].names
        own = {name: found[name] for name in (*copies, *self._added) if name in found}
        labels = {name: values for name, values in self.scm.network.values.items() if is_text(values)}
        listed = {**labels, **base.declared}  # A copy keeps even those labels that it cannot reach.
        self._own = System(own, {n: listed[origin(n)] for n in own if n in copies and origin(n) in listed})
        shared = {name: expr for name, expr in base.equations.items() if name in found}
        self.system = System(shared | self._own.equations, {**base.declared, **self._own.declared})
        self.probe = self._own.probe(self.scm.probe, lenient=True)

    def _check(self) -> None:
        single = list(self.observed) if self.kind == "rows" else [*self.observed, *self.queried]
        for name in single:
            if self.probe[name].ndim > 1:
                raise WouldaError("The query is about a whole list. Ask about one item of it, such as V[0].")
        for name, value in self.observed.items():
            if is_text(self.probe[name]) != isinstance(value, str):
                raise WouldaError(f"The condition on {origin(name)} compares a label with a number. Use one kind.")
        if self.kind in ("E", "Var") and any(is_text(self.probe[name]) for name in self.targets):
            raise WouldaError(f"{self.kind}[...] needs numbers, but gets labels. Ask for their distribution: P(...).")
        if self.scm.coupling == UNKNOWN and any(count > 1 and "@" not in site for site, count in self.sites.items()):
            raise WouldaError(
                f"{self.scm.name!r} is a Bayesian network, whose tables do not settle this counterfactual. Name a "
                'coupling: load it with coupling="gumbel-max" or coupling="inverse-cdf" (--set coupling=gumbel-max).'
            )
