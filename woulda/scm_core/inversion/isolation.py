"""Which draws an observed value is solved for, and its equation written out as far as those draws."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda.errors import WouldaError
from woulda.scm_core.inversion.roots import INVERSES, SUPPORT, Point, UnsolvableError, abducted_place, smooth_places
from woulda.scm_core.language.expression import DISCRETE, DISTRIBUTIONS, Expr, constant, variable, written_out
from woulda.scm_core.language.families import CONTINUOUS, COUNTS, SPREAD
from woulda.scm_core.language.labels import is_text
from woulda.scm_core.noise import Law
from woulda.scm_core.system import PROBE_ROWS, System, blame, probe_noise
from woulda.scm_core.walks import reach

# The range of the search. It recurses, and each draw that it finds is weighed against each other one.
_DEEPEST = 60  # operations and variables, between an observed value and a draw that explains it
_MOST_DRAWS = 32  # that one observed value is solved for
_MOST_PARTS = 2000  # of a written-out equation, that read those draws
_MOST_BRANCHES = 16  # of a list or a chain of operators that is taken apart
_LAWS: dict[str, Law] = {"normal": "normal", "uniform": "uniform", **{law: CONTINUOUS[law].noise for law in CONTINUOUS}}
_ON_LISTS = ("index", "and", "or", "sum", "dot")  # that are left after `_simplified`
# A heavy tail explains any outlier, and a density with a pole gives weights that may have no variance.
_PREFERENCE = {"student_t": 1, "laplace": 1, "gamma": -1, "beta": -1}
_ONE_TO_ONE = frozenset(["+", "*", "/", "quantile", *INVERSES])  # in each argument
_ARITHMETIC = ("+", "*", "/", "//", "%", "**", "^", "abs", "clip", "floor", "round", "listed", "python", *INVERSES)
_NEVER_FLAT = ("name", "constant", "+", "*", "/", "**", "abs", "sin", "cos", *_LAWS, *INVERSES)
_MONOTONE = ("+", "*", "neg", "min", "max", "clip", "floor", "round")  # in each argument


class Scope(NamedTuple):
    """A system with example rows, the names whose values will be given, and the names that are finite."""

    system: System
    probe: Mapping[str, Array]
    known: Collection[str]
    finite: Collection[str]

    def equation(self, name: str) -> Expr:
        """A variable's equation, with its listed values."""
        expr = self.system.equations[name]
        listed = self.system.declared.get(name)
        return expr if listed is None else Expr("listed", (expr,), listed)

    def revealed_by(self, evidence: Iterable[str]) -> "Scope":
        """The same, where an observed copy of a hidden variable takes over its equation, and stands for it in others.

        Otherwise evidence that reads the hidden one would keep its draws from being solved for the copy.
        """
        equations, declared = self.system.equations, self.system.declared
        copies = {
            source: name
            for name in evidence
            if equations[name].op == "name"
            and self.is_hidden(source := equations[name].value)
            and np.array_equal(declared.get(name, ()), declared.get(source, ()))
        }
        if not copies:
            return self
        names = {source: variable(name) for source, name in copies.items()}
        swapped = {**equations, **{name: equations[source] for source, name in copies.items()}}
        rewritten = {name: expr.substitute(names) for name, expr in swapped.items()} | names
        return self._replace(system=System(rewritten, declared))

    def is_hidden(self, name: str) -> bool:
        """Whether a name has an equation, and no given value."""
        return name in self.system.equations and name not in self.known

    def is_discrete(self, name: str) -> bool:
        """Whether a variable has no density."""
        return name in self.finite or (name in self.probe and self.probe[name].dtype.kind != "f")

    def behind(self, names: Iterable[str]) -> set[str]:
        """These variables, and the hidden ones that they read, back to those that are known."""
        return reach(names, lambda name: filter(self.is_hidden, self.system.equations[name].names))

    def sites_behind(self, name: str) -> set[str]:
        """The draws on which a variable depends, given those that are known."""
        return {site for each in self.behind([name]) for site in self.system.equations[each].sites}


class ContinuousEquation(NamedTuple):
    """An observed variable's equation, written out as far as the draws that it is solved for."""

    expr: Expr
    laws: Mapping[str, Law]  # of the draws that stand in it as names
    sites: tuple[str, ...] = ()  # those of them that it is solved for
    always_moves: bool = False  # Its slope in one of the sites is expected to be other than 0 in every row.
    complete: bool = False  # Where it has no such slope, no other draw moves it.
    monotone: bool = False  # It has one site, and one root at most.
    one_to_one: bool = False  # That root needs no checking.
    unit: float = 1.0  # how far a standard draw moves it, if that is under 1


class Branch(NamedTuple):
    """A discrete equation in the rows where all `tests` hold. The outcome of its `draw` stands in it as a name."""

    tests: tuple[Expr, ...]
    expr: Expr
    draw: Expr | None


class _Cover(NamedTuple):
    """The draws to solve one part of an equation for. Its fields are those of `ContinuousEquation`."""

    sites: tuple[str, ...]
    always_moves: bool
    complete: bool


_FLAT = _Cover((), always_moves=False, complete=True)  # No draw moves it.
_BLOCKED = _Cover((), always_moves=False, complete=False)  # Draws that cannot be solved for may.


class _TooLongError(Exception):
    """An equation is too long to write out."""


def occurrences(expr: Expr) -> list[str]:
    """Each variable and site, as often as it is read. Only one branch of a condition is read in any row."""
    if expr.op == "if":
        test, then, otherwise = map(occurrences, expr.args)
        return [*test, *(Counter(then) | Counter(otherwise)).elements()]
    if expr.op == "name":
        return [expr.value]
    found = [expr.value.name] if expr.op in DISTRIBUTIONS else []
    for arg in expr.args:
        found += occurrences(arg)
    return found


class Isolation:
    """The search for one observed variable's draws. `reads` counts the names and sites on the way to them."""

    def __init__(self, scope: Scope, name: str, reads: Mapping[str, int]) -> None:
        self.scope = scope
        self.name = name
        self.reads = reads
        self._laws: dict[str, Law] = {}
        self._avoided: set[str] = set()

    def continuous(self, *blocked: Container[str]) -> ContinuousEquation:
        """The equation with few draws, of which one moves it wherever it moves at all, if there are such.

        One search is made past each set of `blocked` names and sites, and their draws are joined.
        """
        own = self.scope.system.equations[self.name]
        while True:
            covers = [self._cover(own, _DEEPEST, each, {}) for each in blocked]
            found = tuple(dict.fromkeys(site for cover in covers for site in cover.sites))
            sites = found[:_MOST_DRAWS]
            if not sites:
                return ContinuousEquation(own, {})
            try:
                expr = self._written(own, sites, partial(self._taken_apart, sites))
            except _TooLongError:
                self._avoided.update(found[len(sites) // 2 :])
                continue
            laws = {site: self._laws[site] for site in expr.names if site in self._laws}
            always_moves = sites == found and any(cover.always_moves for cover in covers)
            complete = sites == found and any(cover.complete for cover in covers)
            equation = ContinuousEquation(expr, laws, sites, always_moves, complete, unit=self._unit(expr, sites, laws))
            readers = _readers(expr, sites[0])
            if always_moves and len(sites) == 1 and readers <= _ONE_TO_ONE:
                return equation._replace(monotone=True, one_to_one=True)
            counts = {site: self._count_roots(expr, site, laws) for site in sites}
            if all(counts.values()):
                one_root = list(counts.values()) == [1]
                one_to_one = one_root and readers <= {*_ONE_TO_ONE, "python"}
                monotone = one_to_one or (one_root and occurrences(expr).count(sites[0]) == 1)
                return equation._replace(monotone=monotone, one_to_one=one_to_one)
            self._avoided.update(site for site, count in counts.items() if not count)

    def discrete(self, blocked: Container[str]) -> list[Branch]:
        """The branches of the equation, each with a discrete draw if it has one that its tests do not read."""
        branches: list[Branch] = []
        waiting: list[tuple[Expr, tuple[Expr, ...], tuple[Array, ...]]] = [(self.scope.equation(self.name), (), ())]
        while waiting:
            expr, tests, lists = waiting.pop()
            has_room = len(branches) + len(waiting) + len(lists) < _DEEPEST
            if expr.op == "listed":
                waiting.append((expr.args[0], tests, (expr.value, *lists)))
            elif expr.op == "if" and has_room:
                test, then, otherwise = expr.args
                waiting += [(then, (*tests, test), lists), (otherwise, (*tests, Expr("not", (test,))), lists)]
            elif expr.op == "name" and has_room and self._is_free(expr.value, blocked) and self.reads[expr.value] == 1:
                waiting.append((self.scope.equation(expr.value), tests, lists))
            else:
                for listed in lists:
                    expr = Expr("listed", (expr,), listed)
                branches.append(self._branch(expr, tests, blocked))
        if any(branch.draw for branch in branches):
            return branches
        return [Branch((), self.scope.equation(self.name), None)]

    def dependents(self, sites: Collection[str]) -> set[str]:
        """The hidden variables, between these draws and the observed one, that the draws can change."""
        return reach(sites, self._children.__getitem__) - set(sites)

    @cached_property
    def _children(self) -> Mapping[str, list[str]]:
        children = defaultdict(list)
        for name in filter(self.scope.is_hidden, self.reads):
            expr = self.scope.system.equations[name]
            for read in (*expr.names, *expr.sites):
                children[read].append(name)
        return children

    def _is_free(self, name: str, blocked: Container[str]) -> bool:
        return self.scope.is_hidden(name) and name not in blocked and self.scope.probe[name].ndim == 1

    def _in_order(self, expr: Expr, places: Sequence[int]) -> list[int]:
        """Some arguments, with those first that are likeliest to be the equation's own noise."""

        def has_parents(arg: Expr) -> bool:
            return any(self.scope.is_hidden(name) and self.scope.system.equations[name].names for name in arg.names)

        def rank(place: int) -> tuple[bool, int, bool, int]:
            arg = expr.args[place]
            laws = [self.scope.system.equations[name].op for name in arg.names if self.scope.is_hidden(name)]
            preference = sum(_PREFERENCE.get(law, 0) for law in {*laws, *(part.op for part in arg.walk())})
            return has_parents(arg), -preference, arg.op not in DISTRIBUTIONS, -place

        return sorted(places, key=rank)

    def _cover(self, expr: Expr, depth: int, blocked: Container[str], seen: dict[str, _Cover]) -> _Cover:
        """The draws to solve a single number for. `seen` keeps those of each variable."""
        if expr.op == "name":
            name = expr.value
            if not self.scope.is_hidden(name) or self.scope.is_discrete(name):
                return _FLAT
            if not self._is_free(name, blocked) or depth <= 0:
                return _BLOCKED
            if name not in seen:
                found = self._cover(self.scope.system.equations[name], depth - 1, blocked, seen)
                seen[name] = found._replace(always_moves=found.always_moves and self.reads[name] == 1)
            return seen[name]
        expr = _simplified(expr)
        own = self._cover_of_draw(expr, blocked) if expr.op in _LAWS else _FLAT
        if own.always_moves:
            return own
        places = smooth_places(expr)
        if not places:
            return _FLAT
        if depth <= 0 or expr.op in _ON_LISTS or (expr.op in ("min", "max") and len(places) == 1):
            is_given = not expr.sites and not any(map(self.scope.is_hidden, expr.names))
            return own._replace(complete=is_given)
        parts = []
        for place in self._in_order(expr, places):
            found = self._cover(expr.args[place], depth - 1, blocked, seen)
            parts.append(found)
            if not found.always_moves:
                continue
            others = expr.args[:place] + expr.args[place + 1 :]
            if expr.op in ("+", "abs", *INVERSES) or (expr.op == "/" and place == 0):
                return found
            if expr.op == "python" and self._always_matters(expr, place):
                return found
            # The result is 0 where another factor is. If that passes through 0, its own draws can explain a 0 too.
            if expr.op in ("*", "/") and not any(map(self._changes_sign, others)):
                return found._replace(always_moves=all(map(self._is_never_zero, others)))
        sites = tuple(dict.fromkeys(site for part in [own, *parts] for site in part.sites))
        always_moves = expr.op in ("if", "min", "max") and all(part.always_moves for part in parts)
        return _Cover(sites, always_moves, all(part.complete for part in [own, *parts]))

    def _cover_of_draw(self, draw: Expr, blocked: Container[str]) -> _Cover:
        site = draw.value.name
        if site in blocked or site in self._avoided:
            return _BLOCKED
        always_moves = self.reads[site] == 1 and all(map(self._is_never_zero, _spreads(draw)))
        return _Cover((site,), always_moves, complete=True)

    def _taken_apart(self, sites: Collection[str], expr: Expr) -> Expr:
        """`expr` in a form that `Point` can solve. A continuous draw becomes a function of its site."""
        is_chosen = expr.op in _LAWS and expr.value.name in sites
        if expr.op in ("index", "dot", *_LAWS) and not is_chosen and self._examples(expr, {}).value(expr).ndim > 1:
            return expr
        if expr.op not in _LAWS:
            return _simplified(expr)
        self._laws[expr.value.name] = _LAWS[expr.op]
        value = variable(expr.value.name)
        if expr.op not in CONTINUOUS:
            return Expr("+", (expr.args[0], Expr("*", (*_spreads(expr), value))))
        location, scale, shapes = CONTINUOUS[expr.op].parts(expr.args)
        value = Expr("quantile", (value, *shapes), expr.op)
        value = Expr("*", (scale, value)) if scale else value
        return Expr("+", (location, value)) if location else value

    def _always_matters(self, function: Expr, place: int) -> bool:
        """Whether a Python equation's slope in one parent seems to keep its sign."""
        if not all(self._is_never_flat(arg) for at, arg in enumerate(function.args) if at != place):
            return False
        if hasattr(function.value.code, "abduct"):
            return place == abducted_place(function)
        with np.errstate(all="ignore"), blame(self.name):
            slopes = self._examples(function, {}).partial(function, place)
        return bool((slopes > 0).all() or (slopes < 0).all())

    def _changes_sign(self, expr: Expr) -> bool:
        if not expr.sites and not any(map(self.scope.is_hidden, expr.names)):
            return False
        examples = self._examples(expr, {}).value(expr)
        return bool(examples.dtype.kind == "f" and examples.min() < 0 < examples.max())

    def _is_never_zero(self, expr: Expr) -> bool:
        if expr.op == "constant":
            return bool(expr.value.all())
        return self._is_never_flat(expr) and bool(self._examples(expr, {}).value(expr).all())

    def _is_never_flat(self, expr: Expr) -> bool:
        """Whether its example rows can be trusted: no rare outcome of a draw can make it 0."""
        hidden = [name for name in expr.names if self.scope.is_hidden(name)]
        if not hidden and not expr.sites:
            return True
        return not any(map(self.scope.is_discrete, hidden)) and all(part.op in _NEVER_FLAT for part in expr.walk())

    def _examples(self, expr: Expr, laws: Mapping[str, Law]) -> Point:
        values = {name: self.scope.probe[name] for name in expr.names if name not in laws}
        return Point(values | {site: probe_noise(site, law, ()) for site, law in laws.items()}, PROBE_ROWS, probe_noise)

    @np.errstate(all="ignore")
    def _unit(self, expr: Expr, sites: Collection[str], laws: Mapping[str, Law]) -> float:
        """The steepest slope that examples show, over all that a draw can be. It is 1 if that is more, or 0."""
        examples = self._examples(expr, laws)
        steepest = 0.0
        for site in sites:
            with contextlib.suppress(WouldaError):  # A Python equation may refuse values that it never gets.
                low, high = SUPPORT[laws[site]]
                slopes = examples.at(site, np.linspace(low, high, PROBE_ROWS)).slopes(expr, [site])[site]
                steepest = max(steepest, np.nan_to_num(np.abs(slopes)).max())
        return min(float(steepest), 1.0) or 1.0

    @np.errstate(all="ignore")
    def _count_roots(self, expr: Expr, site: str, laws: Mapping[str, Law]) -> int:
        """How many roots are tried in one draw, or 0 if the equation cannot be solved for it."""
        examples = self._examples(expr, laws)
        try:
            with blame(self.name):
                return len(examples.roots(expr, site, laws[site], examples.value(expr) * np.ones(PROBE_ROWS)))
        except UnsolvableError:
            return 0

    def _branch(self, expr: Expr, tests: tuple[Expr, ...], blocked: Container[str]) -> Branch:
        """The branch with the first discrete draw in `expr` that it can be solved for, if there is one."""
        waiting = [(expr, _DEEPEST)]
        followed = set()
        while waiting:
            part, depth = waiting.pop()
            if part.op in (*DISCRETE, *COUNTS) and self._is_own_draw(part, tests, blocked):
                site = part.value.name
                try:
                    written = self._written(expr, [site], partial(_as_name, part))
                except _TooLongError:
                    continue
                if part.op in DISCRETE or (
                    _is_monotone(written, site) and self._examples(part, {}).value(part).ndim == 1
                ):
                    return Branch(tests, written, part)
            if part.op == "name" and depth > 0 and self._is_free(part.value, blocked) and part.value not in followed:
                followed.add(part.value)
                waiting.append((self.scope.system.equations[part.value], depth - 1))
            elif depth > 0:
                first = 1 if part.op in ("if", "index") else 0  # not the test, or the table
                places = range(first, len(part.args))
                if part.op in ("if", "index", *_ARITHMETIC) or (part.op in ("min", "max") and len(places) > 1):
                    waiting += [(part.args[place], depth - 1) for place in reversed(self._in_order(part, places))]
        return Branch(tests, expr, None)

    def _is_own_draw(self, draw: Expr, tests: Sequence[Expr], blocked: Container[str]) -> bool:
        """Whether a discrete draw is free, acts in one world only, and has no say in the tests."""
        site = draw.value.name
        readers = len(self._children[site])
        if site in self.scope.system.equations[self.name].sites:
            readers += 1
        if site in blocked or readers > 1:
            return False
        changed = self.dependents([site])
        return all(site not in test.sites and changed.isdisjoint(test.names) for test in tests)

    def _written(self, expr: Expr, sites: Collection[str], form: Callable[[Expr], Expr]) -> Expr:
        """`expr` with the equations of its variables, and another `form` of its parts, where they read these sites."""
        changed = self.dependents(sites)
        equations, declared = self.scope.system.equations, self.scope.system.declared
        done: dict[Expr, tuple[Expr, int]] = {}  # with how many of its parts read a site

        def write(part: Expr, depth: int) -> tuple[Expr, int]:
            if part.op == "name" and part.value in changed:
                if depth > 3 * _DEEPEST:
                    raise _TooLongError
                inner, size = write(equations[part.value], depth + 1)
                if part.value in declared:
                    inner = Expr("listed", (inner,), declared[part.value])
                return inner, size
            if not part.args or (changed.isdisjoint(part.names) and not _holds(part, sites)):
                return part, 0
            if part not in done:
                new = form(part)
                written = [write(arg, depth + 1) for arg in new.args]
                size = 1 + sum(size for _, size in written)
                if size > _MOST_PARTS:
                    raise _TooLongError
                done[part] = Expr(new.op, tuple(arg for arg, _ in written), new.value), size
            return done[part]

        whole, _ = write(expr, 0)
        return whole


def _holds(expr: Expr, sites: Collection[str]) -> bool:
    return any(part.op in DISTRIBUTIONS and part.value.name in sites for part in expr.walk())


def _as_name(draw: Expr, expr: Expr) -> Expr:
    return variable(draw.value.name) if expr is draw else expr


def _spreads(draw: Expr) -> list[Expr]:
    """What makes a continuous draw a constant, where it is 0."""
    if draw.op in CONTINUOUS:
        domains = CONTINUOUS[draw.op].parameters.values()
        return [arg for arg, domain in zip(draw.args, domains, strict=True) if domain is SPREAD]
    first, second = draw.args
    return [second if draw.op == "normal" else Expr("+", (second, Expr("neg", (first,))))]


def _is_monotone(expr: Expr, site: str) -> bool:
    """Whether in each row a number only rises with a site, or only falls."""
    places = [place for place, arg in enumerate(expr.args) if site in arg.names]
    if not places:
        return True
    if expr.op == "if":
        is_monotone = 0 not in places
    elif expr.op == "listed":
        is_monotone = not is_text(expr.value)
    else:
        is_monotone = places == [0] if expr.op in ("/", "//") else len(places) == 1 and expr.op in _MONOTONE
    return is_monotone and all(_is_monotone(expr.args[place], site) for place in places)


def _simplified(expr: Expr) -> Expr:
    """The same single number, by operations that `Point` can take apart."""
    op, args = expr.op, expr.args
    if op == "dot":
        return written_out(expr)
    if op == "clip":
        return Expr("min", (Expr("max", args[:2]), args[2]))
    if op == "/" and len(args) > 2:
        return Expr(op, (args[0], Expr("*", args[1:])))
    if op in ("**", "%") and 2 < len(args) <= _MOST_BRANCHES:
        return Expr(op, (Expr(op, args[:-1]), args[-1]))
    if op in ("and", "or") and len(args) <= _MOST_BRANCHES:
        rest = args[1] if len(args) == 2 else Expr(op, args[1:])
        return Expr("if", (args[0], rest, constant(0)) if op == "and" else (args[0], args[0], rest))
    if op == "index" and args[0].op == "list" and len(args) == 2 and len(args[0].args) <= _MOST_BRANCHES:
        *items, chosen = args[0].args
        for place, item in reversed(list(enumerate(items))):
            chosen = Expr("if", (Expr("==", (args[1], constant(place))), item, chosen))
        return chosen if items else Expr("+", (chosen, constant(0)))
    return expr


def _readers(expr: Expr, site: str) -> set[str]:
    """The operations that lie between an expression's value and a site."""
    if site not in expr.names or expr.op == "name":
        return set()
    return {expr.op}.union(*(_readers(arg, site) for arg in expr.args))
