"""The kind of problem that is a model plus roles."""

from __future__ import annotations

import dataclasses
import inspect
import numbers
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from woulda._base.arrays import Array
from woulda._base.files import read_toml, validate
from woulda._base.fingerprint import fingerprint
from woulda.envs import catalogue_index
from woulda.envs.alternatives import graph_with
from woulda.envs.caching import cached_in_owner
from woulda.envs.interface import BaseProblem, foreign_among
from woulda.envs.intervened import IntervenedModel, hidden_causes, state_variables
from woulda.envs.observations import Features
from woulda.envs.policies import Policy, PolicyLike, policy_for
from woulda.envs.roles import UNKNOWN, Roles
from woulda.envs.truth.base import Optimum, Truth, with_policies
from woulda.errors import WouldaError, suggest
from woulda.scm_core import textbook
from woulda.scm_core.base import TABLES
from woulda.scm_core.files import locate, model_contents
from woulda.scm_core.graphs.graph import Graph
from woulda.scm_core.language.expression import current
from woulda.scm_core.model import SCM, read_model

if TYPE_CHECKING:
    from woulda.envs.replay.history import History
    from woulda.envs.simulator import Options, Scenario
    from woulda.envs.simulator.compiled import CompiledSimulator
    from woulda.envs.truth.tables import Tables
    from woulda.scm_core.noise import Noise

_ROLES = tuple(Roles.model_fields)
_RIVAL_ROLES = {
    "horizon": ["time_limit"],
    "time_limit": ["horizon"],
    "action": ["intervene", "decisions"],
    "intervene": ["action", "decisions"],
    "decisions": ["action", "intervene", "observe"],
}
_KINDS: dict[type, type] = {bool: bool, int: numbers.Integral, float: numbers.Real, str: str}


@dataclasses.dataclass(frozen=True)
class Hooks:
    """What a problem that is built in Python may bring besides its model. All are optional.

    Args:
        text: `text(variables)` draws one run before its action, as a string. `woulda play` gives it only the observed
            variables.
        picture: `picture(variables)` draws the same as RGB bytes.
        expert: `expert(first)(now)` gives each row's action probabilities, from `prev(V)`, keyed V, at the first step
            and now.
        posterior: `posterior(history, noise)` gives a `Scenario` behind each logged episode.
        features: `features(rows)(obs, last_action, t)` gives a policy's input. It remembers each row's episode until
            `t` is 0.
        model: `model()` builds the model that studies grant, where that is not the true one.

    >>> from woulda import SCM
    >>> coin = SCM(equations={"X": "bernoulli(0.5)", "Y": "X"})
    >>> problem = Problem(coin, action="X", reward="Y", hooks=Hooks(text=lambda variables: "Heads or tails?"))
    """

    text: Callable[[Mapping[str, Array]], str] | None = None
    picture: Callable[[Mapping[str, Array]], Array] | None = None
    expert: Callable[[Mapping[str, Array]], Callable[[Mapping[str, Array]], Array]] | None = None
    posterior: Callable[[History, Noise], Scenario] | None = None
    features: Features | None = None
    model: Callable[[], Problem] | None = None


class Problem(BaseProblem):
    """A decision problem: a model, and which of its variables are the action, the reward and the observation.

    Bandits, treatment regimes, influence diagrams, MDPs and POMDPs are all this one class.

    Args:
        scm: The model.
        hooks: Python code that goes with it, such as a renderer.
        **roles: The keys of a model file's `[problem]` table, such as `action`, `reward` and `observe`.

    >>> casino = Problem.load("greedy-casino")
    >>> round(casino.optimum.interventional, 2), round(casino.optimum.counterfactual, 2)
    (0.3, 0.45)
    >>> casino.decisions
    (Decision(variables=('X',), sees=()),)
    """

    scm: SCM
    has_natural_action = True

    def __init__(self, scm: SCM, /, *, hooks: Hooks | None = None, **roles: object) -> None:
        if not isinstance(scm, SCM):
            raise WouldaError(f"Problem takes an SCM, not {scm!r:.60}. For a file or a name, use Problem.load.")
        place = f"[problem] of {scm.name!r}"
        self._written_scm = scm  # before a role that is an expression gets a variable
        self._written_roles = validate(Roles, roles, place)
        try:
            if scm.evidence:
                raise WouldaError("the model holds evidence, which cannot be simulated. Use the model without it.")
            self.scm, self.roles = _name_expressions(scm, self._written_roles)
            self.roles.check(self.scm)
            self.roles = self.roles.shortened()
            self.intervened = IntervenedModel(self.scm, self.roles)
            if self.roles.graph is not None or self.roles.assume_edges:
                self.graph  # noqa: B018  # A fault in it shows now.
        except WouldaError as error:
            raise WouldaError(f"{place}: {error}") from error.__cause__
        model = self.intervened
        super().__init__(
            model.name,
            model.arms,
            model.observations,
            decisions=model.decisions,
            masked=model.masked,
            allowed=model.allowed,
            reward=model.reward,
            feedback=model.feedback,
            finite_values=model.finite_values,
            horizon=model.horizon,
            time_limit=model.time_limit,
            can_end=model.can_end,
            discount=model.discount,
        )
        self.hooks = hooks or Hooks()
        self.reveals_intent = not self.roles.intervene and self.roles.intent
        self.objective = self.roles.objective
        self.costs = self.roles.costs
        self.success = self.roles.success
        self.drift_cycle = model.period * model.phases if self.roles.drift else None
        self.features = self.hooks.features
        self._build: Callable[..., Problem] | None = None  # the catalogue's function that made it
        self.built_with: Mapping[str, object] = {}  # the keywords that function was given

    @classmethod
    def load(cls, source: Problem | str | os.PathLike[str], /, **parameters: object) -> Problem:
        """Read a problem from a model file, or from the catalogue.

        Args:
            source: A path, a name from `woulda list`, or a problem.
            **parameters: Values that replace its constants or roles.

        Returns:
            The problem.
        """
        if isinstance(source, BaseProblem):
            problem = require_model(source, "to work from")
            return problem.with_parameters(**parameters) if parameters else problem
        path = model_file(source)
        if path.suffix == ".py":
            return _built(catalogue_index.builder(path), parameters)
        scm, roles = read_model(path, parameters, _ROLES)
        changes = {key: value for key, value in parameters.items() if key in _ROLES and key not in scm.constants}
        if not roles and not changes:
            raise WouldaError(f"{path} has no [problem] table. Name the action and the reward there, or as keywords.")
        return cls(scm, **_replace_roles(roles, changes))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as a model file. Hooks are Python, so they are left out.

        Args:
            path: The `.toml` file to write.
        """
        from woulda.scm_core.files import write_model

        write_model(self._written_scm, path, self._written_roles.model_dump(mode="json", exclude_defaults=True))

    def with_parameters(self, /, **changes: object) -> Problem:
        """The same problem with other constants or roles.

        Args:
            **changes: The new values, by name.

        Returns:
            A new problem.
        """
        if self._build:
            return _built(self._build, {**self.built_with, **changes})
        for key in changes:
            if key not in self.scm.constants and key not in _ROLES:
                raise WouldaError(f"{self.name!r} has no parameter {key!r}. {suggest(key, self.scm.constants)}")
        constants: dict[str, Any] = {key: value for key, value in changes.items() if key in self._written_scm.constants}
        recast = {key: value for key, value in changes.items() if key not in constants}
        roles = _replace_roles(self._written_roles.model_dump(exclude_defaults=True), recast)
        return Problem(self._written_scm.with_constants(**constants), hooks=self.hooks, **roles)

    def simulate(self, runs: Sequence[int] | Array, seed: int, options: Options | None = None) -> CompiledSimulator:
        """Start some runs, which are stepped together. Each is the same in any batch.

        Args:
            runs: The runs' numbers.
            seed: The seed of all exogenous noise.
            options: What to show and record, and which stream of noise to use.

        Returns:
            A simulator that is ready for the first actions.

        >>> casino = Problem.load("inevitable-regret").simulate(range(4), seed=0)
        >>> casino.step(1 - casino.natural).reward.tolist()
        [1.0, 1.0, 1.0, 1.0]
        """
        from woulda.envs.simulator.compiled import CompiledSimulator
        from woulda.envs.simulator.decisions import DecisionsSimulator

        kind = DecisionsSimulator if self.roles.decisions else CompiledSimulator
        return kind(self.intervened, runs, seed, options)

    def value(self, policy: PolicyLike) -> float:
        """The value of a policy: exact on a finite problem, whether or not its state is hidden, and else simulated.

        Args:
            policy: A policy in any form. Without a horizon, its `t` is 0 unless the model reads `t`.

        Returns:
            The expected discounted return of an episode, which for a bandit is the mean reward. If it is simulated,
            or the model fitted, it is an estimate, which prints its error and has it as `stderr`.

        >>> round(Problem.load("inventory").value("1 - intent"), 6)
        9.0
        """
        from woulda.envs.values import value_of

        has_intent = not self.roles.intervene
        played = policy_for(policy, self.arms, self.observations, intent=has_intent)
        return value_of(self, self.intervened, played, lambda: ((each, each.intervened) for each in refits_of(self)))

    def editable(self, intent: bool = False) -> tuple[str, ...]:
        """What the source problems of a curriculum may change, by the model's own graph: see `Graph.editable`.

        Args:
            intent: Whether the agent sees its intent.

        Returns:
            The variables whose equations can change at every step, and as `initial V` the starting values that can.

        >>> Problem.load("corridor").editable()
        ('initial cell',)
        """
        from woulda.envs.editing import editable

        return editable(self.scm, self.roles, intent)

    @property
    def tables(self) -> Tables:
        """The transition and reward tables of a finite problem."""
        from woulda.envs.truth.tables import tables_of

        return tables_of(self.intervened)

    @cached_property
    def truth(self) -> Truth:
        """What regret is measured against. No agent sees it."""
        from woulda.envs.truth.means import heavy_tail

        if reason := heavy_tail(self.intervened):
            return Truth.unavailable(reason)
        if self.roles.decisions:
            from woulda.envs.truth.decisions import decisions_truth

            return decisions_truth(self.intervened)
        if self.sequential:
            from woulda.envs.truth.sequential import sequential_truth

            return sequential_truth(self.intervened)
        if self.arms.soft:
            from woulda.envs.truth.linear import linear_model, linear_truth

            if linear := linear_model(self.intervened):
                return linear_truth(linear)
        if self.observations.count and len(self.arms):
            from woulda.envs.truth.bandit import bandit_truth

            truth = bandit_truth(self.intervened)
            if truth is not None:
                return truth
        from woulda.envs.truth.continuous import continuous_truth

        return continuous_truth(self.intervened)

    @cached_property
    def optimum(self) -> Optimum:
        """The values of acting on intent, of the best policy blind to intent, and of the best one that sees it.

        Those of a fitted model say so, and their error includes that of the fit.
        """
        optimum = self.truth.optimum
        if self.scm.fitted:
            from woulda.envs.truth.fitted import fitted_optimum

            optimum = fitted_optimum(optimum, self.intervened)
        return with_policies(optimum, self._best_policy)

    @cached_in_owner
    def _best_policy(self, sees_intent: bool) -> Policy:
        from woulda.envs.truth.best_policy import best_tables

        return best_tables(self.truth, self.intervened, sees_intent)

    @cached_property
    def graph(self) -> Graph | None:
        """The causal graph that agents are given, or None where `graph = "unknown"`."""
        if self.roles.graph == UNKNOWN:
            return None
        true = graph_with(self.scm, self.intervened.alternatives)
        return _briefed_graph(true, self.roles, added_reward=self.roles.reward != self._written_roles.reward)

    @cached_property
    def has_blank_graph(self) -> bool:
        """Whether `graph` is written with no edges, which says that nothing affects the reward."""
        if self.roles.graph in (None, UNKNOWN) or self.roles.assume_edges:
            return False
        written = Graph.parse(self.roles.graph or "")
        return not written.directed and not written.bidirected

    @cached_property
    def granted_model(self) -> Problem:
        """The model that a study hands to agents: the problem itself, unless it brings a mistaken one."""
        return self.hooks.model() if self.hooks.model else self

    @cached_property
    def fingerprint(self) -> str:
        """A hash that changes when the model, its roles or its hooks do."""
        return fingerprint([self.scm, self.roles.model_dump(exclude_defaults=True), self.hooks])

    @property
    def sequential(self) -> bool:
        """Whether it is more than a bandit."""
        return self.intervened.sequential

    @property
    def state(self) -> tuple[str, ...]:
        """What a step takes from earlier ones: `t`, `prev(V)`, or `prev(?)` if V is hidden.

        >>> Problem.load("treatment-regime").state
        ('prev(?)', 'prev(S)', 'prev(S1)', 'prev(X)', 't')
        """
        return state_variables(self.intervened)

    @property
    def ending(self) -> tuple[str, ...]:
        """The variable that is `terminal`, or those that it reads if it was written as an expression."""
        terminal = self.roles.terminal
        if terminal is None:
            return ()
        names = (terminal,) if terminal == self._written_roles.terminal else self.scm.system.equations[terminal].names
        return names if all(name == "t" or current(name) in self.scm.observed for name in names) else ()

    @property
    def hidden_causes(self) -> list[str]:
        """The single values that an agent never sees and cannot affect, with the causes of its intent first."""
        return hidden_causes(self.intervened)

    @property
    def traced(self) -> Mapping[str, str]:
        """Every variable, hidden ones included, and its column in a trace."""
        columns = {name: name for name in (*self.scm.system.inputs, *self.scm.noise, *self.scm.equations)}
        if self.intervened.intent:
            columns[self.intervened.intent] = "natural_action"
        return columns

    @property
    def calls_python(self) -> bool:
        """Whether a step runs a Python equation, or has NumPy work on a large array."""
        from woulda.envs.simulator import Options
        from woulda.envs.simulator.assembly import assemble

        return assemble(self.intervened, Options(feedback=False)).compiled.calls_python

    @cached_property
    def foreign_parts(self) -> tuple[object, ...]:
        """Its Python equations and hooks, which a worker must be sent."""
        functions = [item for table in TABLES for item in getattr(self.scm, table).values() if callable(item)]
        return tuple(foreign_among([type(self), functions, vars(self.hooks)]))

    def __deepcopy__(self, memo: dict[int, object]) -> Problem:
        """It never changes, and Gymnasium copies an environment's keywords several times."""
        return self

    def __repr__(self) -> str:
        fitted = f", fitted to {self.scm.fitted.rows:,} rows" if self.scm.fitted else ""
        return f"<Problem {self.name!r}: {'sequential' if self.sequential else 'bandit'}, {self.arms}{fitted}>"

    def _repr_html_(self) -> str:
        """Its model, and below it the roles. The optima are left out, since they can take long to work out."""
        from woulda.scm_core.model import code_html

        roles = []
        for key, value in self.roles.model_dump(exclude_defaults=True).items():
            text = ", ".join(map(str, value)) if isinstance(value, tuple) else str(value)
            roles.append(f"{key} {code_html(text)}")
        arms = f"{len(self.arms):,} arms" if len(self.arms) else str(self.arms)
        kind = "A sequential problem" if self.sequential else "A bandit"
        return f"<div>{self.scm._repr_html_()}<p>{kind} with {arms}: {'; '.join(roles)}.</p></div>"


def require_model(problem: BaseProblem, purpose: str) -> Problem:
    """The problem, if it is of the kind that has a model. `purpose` finishes the sentence "It has no model ..."."""
    if not isinstance(problem, Problem):
        raise WouldaError(f"{problem.name!r} has no model {purpose}. Use a problem that is made from a model.")
    return problem


def model_file(source: str | os.PathLike[str]) -> Path:
    """The file of a catalogue problem or a textbook model, or else a user's own path."""
    return locate(source, catalogue_index.files() | textbook.files(), "a name in the catalogue")


def open_model(source: str, parameters: Mapping[str, object]) -> tuple[SCM, Problem | None]:
    """The model in a file, the textbook or the catalogue, and its problem if it, or `parameters`, names roles."""
    path = model_file(source)
    file = read_toml(path) if path.suffix.lower() == ".toml" else {}
    sets_roles = any(key in _ROLES and key not in file.get("constants", ()) for key in parameters)
    if path.suffix == ".py" or "problem" in file or sets_roles:
        problem = Problem.load(source, **parameters)
        return problem.scm, problem
    return SCM.load(path, **parameters), None


def _built(build: Callable[..., Problem], parameters: Mapping[str, object]) -> Problem:
    """Call a catalogue function with the parameters that it names, and apply the rest to what it returns."""
    signature = inspect.signature(build).parameters
    own = {key: value for key, value in parameters.items() if key in signature}
    rest = {key: value for key, value in parameters.items() if key not in signature}
    for key, value in own.items():
        kind = type(signature[key].default)
        if kind in _KINDS and not isinstance(value, _KINDS[kind]):
            raise WouldaError(f"The parameter {key} takes values like {signature[key].default!r}, not {value!r:.60}.")
    problem = build(**own)
    for key in rest:
        if key not in _ROLES and key not in problem.scm.constants:
            known = dict.fromkeys([*signature, *problem.scm.constants])
            raise WouldaError(f"{problem.name!r} has no parameter {key!r}. {suggest(key, known)}")
    if rest:
        problem = problem.with_parameters(**rest)
    problem._build = build
    problem.built_with = parameters
    return problem


def file_contents(problem: Problem) -> dict[str, Any]:
    """What `Problem.save` writes."""
    return model_contents(problem._written_scm, problem._written_roles.model_dump(mode="json", exclude_defaults=True))


def refits_of(problem: Problem) -> Iterator[Problem]:
    """If its model was fitted, the same problem in models that as many other rows could have given."""
    roles = problem.roles.model_dump(exclude_defaults=True)
    return (Problem(refit, hooks=problem.hooks, **roles) for refit in problem.scm.refits)


def _replace_roles(roles: Mapping[str, object], changes: Mapping[str, object]) -> dict[str, Any]:
    """A new role takes the place of those that cannot stand beside it, as a horizon does that of a time limit."""
    displaced = {rival for key, value in changes.items() for rival in _RIVAL_ROLES.get(key, ()) if value}
    return {key: value for key, value in roles.items() if key not in displaced} | dict(changes)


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


def _briefed_graph(true: Graph, roles: Roles, added_reward: bool) -> Graph:
    graph = true
    if roles.graph is not None:
        graph = Graph(graph.nodes).with_edges(roles.graph)
        if added_reward and roles.reward not in Graph.parse(roles.graph).nodes:
            # A reward that was written as an expression is in nobody's graph, so it keeps the causes that it names.
            causes = [(parent, roles.reward) for parent in true.parents(roles.reward)]
            graph = Graph(graph.nodes, [*graph.directed, *causes], graph.bidirected)
    assumed = [roles.assume_edges] if isinstance(roles.assume_edges, str) else roles.assume_edges
    edges = [edge if isinstance(edge, str) else " -> ".join(edge) for edge in assumed]
    return graph.with_edges(edges) if edges else graph
