"""A model plus roles."""

from __future__ import annotations

import dataclasses
import inspect
import math
import numbers
import os
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from woulda._base.arrays import Array
from woulda._base.files import validate
from woulda._base.fingerprint import fingerprint
from woulda.envs import catalogue
from woulda.envs.observations import Observations
from woulda.envs.played import PlayedModel
from woulda.envs.roles import Roles
from woulda.errors import WouldaError, suggest
from woulda.scm_core import textbook
from woulda.scm_core.files import locate
from woulda.scm_core.graphs.graph import Graph
from woulda.scm_core.model import SCM, read_model

if TYPE_CHECKING:
    from woulda.envs.simulator import Simulator
    from woulda.envs.truth.base import Optimum, Truth
    from woulda.envs.truth.tables import Tables

_ROLES = tuple(Roles.model_fields)
_KINDS: dict[type, type] = {bool: bool, int: numbers.Integral, float: numbers.Real, str: str}


@dataclasses.dataclass(frozen=True)
class Hooks:
    """What a problem that is built in Python may bring besides its model. All are optional.

    - `text(variables)` and `picture(variables)` draw one run before its action, as a string or as RGB bytes.
      `woulda play` gives `text` only the observed variables.
    - `expert(first)(now)` gives each row's action probabilities, from `prev(V)`, keyed V, at the first step and now.
    - `posterior(history, noise)` gives a `Scenario` behind each logged episode.
    - `features(rows)(obs, last_action, t)` gives a policy's input. It remembers each row's episode until `t` is 0.
    - `model()` builds the model that studies grant, where that is not the true one.

    >>> from woulda import SCM
    >>> coin = SCM(equations={"X": "bernoulli(0.5)", "Y": "X"})
    >>> problem = Problem(coin, action="X", reward="Y", hooks=Hooks(text=lambda variables: "Heads or tails?"))
    """

    text: Callable[[Mapping[str, Array]], str] | None = None
    picture: Callable[[Mapping[str, Array]], Array] | None = None
    expert: Callable[[Mapping[str, Array]], Callable[[Mapping[str, Array]], Array]] | None = None
    posterior: Callable[..., Any] | None = None
    features: Callable[[int], Callable[[Array, Array, Array], Array]] | None = None
    model: Callable[[], Problem] | None = None


class Problem:
    """A decision problem: a model, and which of its variables are the action, the reward and the observation.

    The keywords are those of a model file's `[problem]` table. Bandits, MDPs and POMDPs are all this one class.

    >>> casino = Problem.load("greedy-casino")
    >>> round(casino.optimum.interventional, 2), round(casino.optimum.counterfactual, 2)
    (0.3, 0.45)
    """

    simulator: Callable[..., Simulator] | None = None  # of a problem that steps itself, with no model

    def __init__(self, scm: SCM, /, *, hooks: Hooks | None = None, **roles: Any) -> None:
        if not isinstance(scm, SCM):
            raise WouldaError(f"Problem takes an SCM, not {scm!r:.60}. For a file or a name, use Problem.load.")
        place = f"[problem] of {scm.name!r}"
        written = validate(Roles, roles, place)
        self._written = scm, written  # before a role that is an expression gets a variable
        try:
            if scm.evidence:
                raise WouldaError("the model holds evidence, which cannot be simulated. Use the model without it.")
            self.scm, self.roles = _name_expressions(scm, written)
            self.roles.check(self.scm)
            self.played = PlayedModel(self.scm, self.roles)
            if self.roles.graph is not None or self.roles.assume_edges:
                self.graph  # noqa: B018
        except WouldaError as error:
            raise WouldaError(f"{place}: {error}") from error.__cause__
        self.name, self.hooks, self.arms = scm.name, hooks or Hooks(), self.played.arms
        self.objective, self.discount = self.roles.objective, self.roles.discount
        self.time_limit = self.roles.time_limit
        self.horizon = self.roles.horizon or (None if self.time_limit or self.roles.terminal else 1)
        self.sequential = self.horizon != 1 or self.scm.sequential
        values, seen = self.played.network.values, self.roles.observe
        self.observations = Observations(
            {name: self.played.probe[name].shape[1:] for name in seen}, {n: values[n] for n in seen if n in values}
        )
        self.derived: dict[object, Any] = {}  # what other modules work out from it once
        self._rebuild: tuple[Callable[..., Problem], dict[str, Any]] | None = None

    @classmethod
    def load(cls, source: Problem | str | os.PathLike[str], /, **parameters: Any) -> Problem:
        """A problem from a model file, or from the catalogue by name. Keywords replace its constants or roles."""
        if isinstance(source, Problem):
            return source.with_parameters(**parameters) if parameters else source
        path = model_file(source)
        if path.suffix == ".py":
            return _built(catalogue.builder(path), parameters)
        scm, roles = read_model(path, parameters, _ROLES)
        changes = {key: value for key, value in parameters.items() if key in _ROLES and key not in scm.constants}
        if not roles and not changes:
            raise WouldaError(f"{path} has no [problem] table. Name the action and the reward there, or as keywords.")
        return cls(scm, **_replace_roles(roles, changes))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as a model file. Hooks are Python, so they are left out."""
        from woulda.scm_core.files import write_model

        scm, roles = self._written
        write_model(scm, path, roles.model_dump(mode="json", exclude_defaults=True))

    def with_parameters(self, /, **changes: Any) -> Problem:
        """The same problem with other constants or roles."""
        if self._rebuild:
            return _built(self._rebuild[0], self._rebuild[1] | changes)
        for key in changes:
            if key not in self.scm.constants and key not in _ROLES:
                raise WouldaError(f"{self.name!r} has no parameter {key!r}. {suggest(key, self.scm.constants)}")
        scm, roles = self._written
        scm = scm.with_constants(**{key: value for key, value in changes.items() if key in scm.constants})
        recast = {key: value for key, value in changes.items() if key not in scm.constants}
        return Problem(scm, hooks=self.hooks, **_replace_roles(roles.model_dump(exclude_defaults=True), recast))

    @cached_property
    def graph(self) -> Graph:
        """The graph that agents are given."""
        return _briefed_graph(self.scm, self.roles, added_reward=self.roles.reward != self._written[1].reward)

    @cached_property
    def truth(self) -> Truth:
        """What regret is measured against. No agent sees it."""
        from woulda.envs.truth import find_truth

        return find_truth(self)

    @property
    def optimum(self) -> Optimum:
        """The values of acting on intent, of the best policy blind to intent, and of the best one that sees it."""
        return self.truth.optimum

    @property
    def random_value(self) -> float:
        """The value of choosing uniformly at random."""
        return self.truth.random_value

    @property
    def tables(self) -> Tables:
        """The transition and reward tables of a finite problem."""
        from woulda.envs.truth.tables import tables_of

        return tables_of(self)

    def value(self, policy: Any) -> float:
        """The exact expected discounted return of a policy on a finite problem.

        A policy is `"natural"`, `"uniform"`, one action, an array of actions `[obs]` or of probabilities
        `[obs, action]`, or a function of arrays `(obs, intent, t)` that gives either.

        >>> round(Problem.load("inventory").value(lambda obs, intent, t: 1 - intent), 6)
        9.0
        """
        from woulda.envs.truth.sequential import value

        return value(self, policy)

    @property
    def feedback(self) -> tuple[str, ...]:
        """The variables that are revealed after each action."""
        if self.roles.feedback is not None:
            return self.roles.feedback
        return self.scm.observed if self.roles.intervene else ()

    @property
    def reveals_intent(self) -> bool:
        """Whether an agent may see the action that it was about to take."""
        return self.roles.action is not None and self.roles.intent

    @property
    def reward_range(self) -> tuple[float, float]:
        """The least and greatest reward of one step, infinite where unknown."""
        values = self.played.network.values.get(self.roles.reward)
        return (-math.inf, math.inf) if values is None else (float(values.min()), float(values.max()))

    @cached_property
    def granted_model(self) -> Problem:
        """The model that a study hands to agents: the problem itself, unless it brings a mistaken one."""
        return self.hooks.model() if self.hooks.model else self

    @cached_property
    def fingerprint(self) -> str:
        """A hash that changes when the model, its roles or its hooks do."""
        return fingerprint([self.scm, self.roles.model_dump(exclude_defaults=True), self.hooks])

    def __deepcopy__(self, memo: dict[int, Any]) -> Problem:
        """It never changes, and Gymnasium copies an environment's keywords several times."""
        return self

    def _repr_html_(self) -> str:
        from woulda.envs.html import problem_html

        return problem_html(self)

    def __repr__(self) -> str:
        arms = f"{len(self.arms)} arms" if len(self.arms) else "continuous actions"
        return f"<Problem {self.name!r}: {'sequential' if self.sequential else 'bandit'}, {arms}>"


def model_file(source: str | os.PathLike[str]) -> Path:
    """The file of a catalogue problem or a textbook model, or else a user's own path."""
    return locate(source, catalogue.files() | textbook.files(), "a name in the catalogue")


def _built(build: Callable[..., Problem], parameters: dict[str, Any]) -> Problem:
    """Call a catalogue function with the parameters that it names, and apply the rest to what it returns."""
    signature = inspect.signature(build).parameters
    own = {key: value for key, value in parameters.items() if key in signature}
    for key, value in own.items():
        kind = type(signature[key].default)
        if kind in _KINDS and not isinstance(value, _KINDS[kind]):
            raise WouldaError(f"The parameter {key} takes values like {signature[key].default!r}, not {value!r:.60}.")
    problem = build(**own)
    for key in parameters:
        if key not in own and key not in _ROLES and key not in problem.scm.constants:
            known = dict.fromkeys([*signature, *problem.scm.constants])
            raise WouldaError(f"{problem.name!r} has no parameter {key!r}. {suggest(key, known)}")
    if len(own) < len(parameters):
        problem = problem.with_parameters(**{key: value for key, value in parameters.items() if key not in own})
    problem._rebuild = build, parameters
    return problem


def _replace_roles(roles: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A new horizon takes the place of a time limit, a new action that of `intervene`, and the other way round."""
    rivals = {"horizon": "time_limit", "time_limit": "horizon", "action": "intervene", "intervene": "action"}
    return {key: value for key, value in roles.items() if not changes.get(rivals.get(key, ""))} | dict(changes)


def _name_expressions(scm: SCM, roles: Roles) -> tuple[SCM, Roles]:
    """Give a role that is written as an expression, such as `reward = "lung == 'no'"`, a variable of its own."""
    for key in ("reward", "terminal", "success"):
        text = getattr(roles, key)
        if text and not text.isidentifier() and text not in scm.system.equations:
            name = key
            while name in scm.system.equations or name in scm.constants:
                name += "_"
            hidden = scm.hidden if key == "reward" else (*scm.hidden, name)
            scm = dataclasses.replace(scm, equations={**scm.equations, name: text}, hidden=hidden)
            roles = roles.model_copy(update={key: name})
    return scm, roles


def _briefed_graph(scm: SCM, roles: Roles, added_reward: bool) -> Graph:
    graph = scm.graph
    if roles.graph is not None:
        graph = Graph(graph.nodes).with_edges(roles.graph)
        if added_reward and roles.reward not in Graph.parse(roles.graph).nodes:
            # A reward that was written as an expression is in nobody's graph, so it keeps the causes that it names.
            causes = [(parent, roles.reward) for parent in scm.graph.parents(roles.reward)]
            graph = Graph(graph.nodes, [*graph.directed, *causes], graph.bidirected)
    assumed = [roles.assume_edges] if isinstance(roles.assume_edges, str) else roles.assume_edges
    edges = [edge if isinstance(edge, str) else " -> ".join(edge) for edge in assumed]
    return graph.with_edges(edges) if edges else graph
