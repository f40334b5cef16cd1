"""A query's worlds as one system: the twin network of Balke and Pearl (1994), for any number of worlds.

A variable is copied only into the worlds that can change it. Its copies keep their draws' sites, and so their noise.
"""

import json
import keyword
import re
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass, field

from woulda._base.arrays import Array
from woulda.errors import WouldaError, suggest
from woulda.scm_core.binding import by_position, simplify
from woulda.scm_core.interventions import settable, setting
from woulda.scm_core.language.expression import COMPARISONS, Equation, Expr, constant, variable
from woulda.scm_core.language.labels import is_text, position
from woulda.scm_core.language.parser import from_function, parse
from woulda.scm_core.language.spelling import NAME, STRING
from woulda.scm_core.model import SCM
from woulda.scm_core.queries.text import ASSIGNMENT, closing, read_settings, split
from woulda.scm_core.system import QUERY, System

MAX_WORLD_VARIABLES = 2_000_000  # worlds times variables

_TOKEN = re.compile(rf"{STRING}|\d[\w.]*+|(?P<name>{NAME})(?P<opens>\s*+[(\[])?|[<>=!]=|[=()]")
_WORLD = re.compile(rf"\[\s*+(?:{NAME})\s*+=(?!=)[^][]*+")
_PLAIN = re.compile(rf"\s*+({NAME})\s*+(?:==\s*+(-?(?:0|[1-9][0-9]{{0,15}})(?:\.[0-9]++)?))?")
_BARE_LABEL = re.compile(r"\s*+(?:[<>=!]=?)\s*+([\w.]++)(?!\s*[(\[])")


@dataclass(eq=False)
class World:
    """Some `settings`, and what stands for each variable that they change: a copy, or a constant."""

    settings: Mapping[str, Expr]
    changed: dict[str, Expr] = field(default_factory=dict)


class Worlds:
    """Reads a query's expressions into expressions over the model's variables and their copies."""

    def __init__(self, scm: SCM, text: str) -> None:
        self.scm, self.values = scm, scm.choices
        self._require_room(len(set(_WORLD.findall(text))))  # before any is built
        self.copies: dict[str, tuple[Expr, dict[str, Expr]]] = {}  # an equation, and what stands for its parents
        self.factual = World({})
        self._worlds = {frozenset[tuple[str, Expr]](): self.factual}
        self._references: dict[str, Expr] = {}  # what each `Y[X=1]` stands for, by a made-up name
        self._known: dict[object, Expr] = {}  # Equal settings and copies are one object.

    def world(self, outer: World, settings: Mapping[str, Equation]) -> World:
        """The world in which `settings` are made on top of those of `outer`."""
        merged = {**outer.settings, **{name: self._setting(name, to, outer) for name, to in settings.items()}}
        key = frozenset(merged.items())
        if key not in self._worlds:
            self._require_room(len(self._worlds))
            self._worlds[key] = self._build(merged)
        return self._worlds[key]

    def read(self, text: str, world: World) -> Expr:
        """An expression in one world, except where brackets name another."""
        if text in self.scm.constants and self.scm.constant_expressions[text].value.ndim > 1:
            raise WouldaError(f"{text!r} is a table of constants, not a variable. {suggest(text, self.scm.observed)}")
        expr = self._parse(text, world, f"{QUERY}@{text}")
        return expr.substitute(ChainMap(world.changed, self._references))

    def values_of(self, text: str) -> Array | None:
        """All values of the variable that `text` names, in whatever world."""
        match = re.fullmatch(rf"({NAME})(\s*\[.*\])?", text, re.DOTALL)
        whole = match and (not match[2] or closing(text, match.end(1)) == len(text) - 1)
        return self.values.get(match[1].strip("`")) if match and whole else None

    def _require_room(self, worlds: int) -> None:
        if worlds * len(self.scm.system.equations) > MAX_WORLD_VARIABLES:
            raise WouldaError(f"The query's worlds hold over {MAX_WORLD_VARIABLES:,} variables. Ask about fewer.")

    def _build(self, settings: Mapping[str, Expr]) -> World:
        equations = dict(self.scm.system.equations)
        for name, to in settings.items():
            if name in to.names:  # do(X=X + 1) shifts the value that X would have taken.
                equations[f"{name}@natural"] = equations[name]
            equations[name] = to.substitute({name: variable(f"{name}@natural")})
        world = World(settings)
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
                    self.copies[self._known[key].value] = expr, parents
                world.changed[name] = self._known[key]
            elif own != name:
                world.changed[name] = self._known.setdefault(own, variable(own))
        return world

    def _setting(self, name: str, to: Equation, outer: World) -> Expr:
        known, to = self.values.get(name), setting(self.scm, name, to)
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

    def _parse(self, text: str, world: World, owner: str) -> Expr:
        """The tree of an expression whose plain names are still the model's own."""
        python = self._as_python(text, world)
        if (plain := _PLAIN.fullmatch(python)) and self._is_variable(name := plain[1].strip("`")):  # Most parts are.
            compared = plain[2] and Expr("==", (variable(name), constant(json.loads(plain[2]))))
            return self._check_comparison(compared) if compared else variable(name)
        try:
            expr = parse(python, owner)
        except WouldaError as error:
            raise WouldaError(f"In {text!r:.80}: {error}") from None
        self._require_names(expr)
        expr = simplify(expr.substitute(self.scm.constant_expressions), {}).rewrite(self._check_comparison)
        declared = self.scm.system.declared
        return simplify(expr, {name: declared[origin(name)] for name in expr.names if origin(name) in declared})

    def _as_python(self, text: str, world: World) -> str:
        """Give each `Y[X=1]` a name, double each `=` that compares, and put quotes around bare labels."""
        pieces, at, calls = [], 0, [False]
        while match := _TOKEN.search(text, at):
            pieces.append(text[at : match.start()])
            piece, at = match[0], match.end()
            name = (match["name"] or "").strip("`")
            if piece[-1] == "(":
                if name == "do":
                    raise WouldaError("do(...) goes after the bar, as a condition of its own: P(Y=1 | do(X=1), Z=0).")
                calls.append(bool(name) and not keyword.iskeyword(name))
            elif piece == ")" and calls[1:]:
                calls.pop()
            elif piece == "=" and not calls[-1]:
                piece = "=="
            elif name and piece[-1] == "[" and ASSIGNMENT.match(text, at):
                end = closing(text, at - 1)
                piece, at = self._refer(name, self.world(world, read_settings(split(text[at:end], ",")))), end + 1
            bare = name in self.values and is_text(self.values[name]) and _BARE_LABEL.match(text, at)
            if bare and (bare[1] in self.values[name] or not self._exists(bare[1])):
                sign = text[at : bare.start(1)].strip()
                piece, at = f"{piece} {'==' if sign == '=' else sign} {bare[1]!r}", bare.end()
            pieces.append(piece)
        return "".join([*pieces, text[at:]])

    def _refer(self, name: str, world: World) -> str:
        if name not in self.scm.system.equations:
            raise WouldaError(f"{name!r} is not a variable. {suggest(name, self.scm.system.equations)}")
        stand_in = world.changed.get(name) or self._known.setdefault(name, variable(name))
        reference = f"{name}@in {id(stand_in)}"
        self._references[reference] = stand_in
        return f" `{reference}` "

    def _exists(self, name: str) -> bool:
        return self._is_variable(name) or name in self.scm.constants

    def _is_variable(self, name: str) -> bool:
        return name in self.scm.system.equations or name in self._references

    def _require_names(self, expr: Expr) -> None:
        for name in expr.names:
            if not self._exists(name):
                is_label = any(is_text(known) and name in known for known in self.values.values())
                remedy = "Put the label in quotes." if is_label else suggest(name, self.scm.system.equations)
                raise WouldaError(f"{name!r} is not a variable. {remedy}")

    def _check_comparison(self, expr: Expr) -> Expr:
        """Refuse a test for a value that the variable never has: it is likelier a slip than a question."""
        for one, other in (expr.args, expr.args[::-1]) if expr.op in COMPARISONS else ():
            known = self.values.get(origin(one.value)) if one.op == "name" and other.op == "constant" else None
            if known is not None and (is_text(known) or expr.op in ("==", "!=")):
                position(origin(one.value), known, other.value[0].tolist())
        return expr


def origin(name: str) -> str:
    """The model's variable that a copy is made from."""
    return name.partition("@")[0]
