"""The truth of a bandit with soft arms whose means are linear: closed forms, and a search that lists no arms."""

import functools
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from woulda._base.arrays import Array
from woulda._base.limits import MAX_OPERATIONS
from woulda.envs.caching import cached_in_owner
from woulda.envs.intervened import IntervenedModel
from woulda.envs.linear_means import ArmSearch, LinearGraph, best_choices, fill_rewards
from woulda.envs.policies import Policy, Uniform
from woulda.envs.situations import Seen
from woulda.envs.truth.base import BestActions, Optimum, Recommend, Regret, Truth, near_best
from woulda.envs.truth.means import mean_system
from woulda.scm_core.finite.network import MEAN
from woulda.scm_core.language.expression import Expr, constant
from woulda.scm_core.noise import Noise
from woulda.scm_core.queries.gaussian import Form, NotLinearError, linear_form
from woulda.scm_core.system import System

_NODE = "@node"
_SLOT_OPERATIONS = 6  # that a branch of the search takes for each weight of its node


class LinearModel:
    """The causes of the reward, each with a mean that is linear in those of its parents under every alternative."""

    def __init__(self, model: IntervenedModel) -> None:
        self.arms = arms = model.arms
        natural = model.scm.system.equations
        forms: dict[str, list[Form]] = {}
        for name in filter(natural.__contains__, model.system.ancestors([model.reward])):
            if name in model.alternatives:
                others = [each.equation for each in model.alternatives[name]]
            else:
                others = [constant(value) for value in arms.values.get(name, ())]
            own = _mean_form(natural[name])
            forms[name] = [own, *(_shifting(name, own, _mean_form(expr)) for expr in others)]
        self.graph = LinearGraph.of({name: [list(form)[1:] for form in listed] for name, listed in forms.items()})
        self.weights = np.zeros(self.graph.parents.shape)
        for row, form in zip(self.weights, (form for listed in forms.values() for form in listed), strict=True):
            row[: len(form)] = list(form.values())
        nodes = {name: node for node, name in enumerate(forms, 1)}
        self._targets = [place for place, name in enumerate(arms.targets) if name in nodes]
        self._nodes = [nodes[name] for name in arms.targets if name in nodes]

    def means(self, actions: Array) -> Array:
        """The mean reward of each checked action."""
        choices = np.zeros((len(actions), self.graph.nodes), int)
        choices[:, self._nodes] = self.arms.choices(actions)[:, self._targets]
        found = np.empty(len(actions))
        fill_rewards(self.graph, self.weights, choices, np.empty(self.graph.nodes), found)
        return found

    def uniform_value(self) -> float:
        """That of vectors that are drawn uniformly. Each node then chooses independently of its parents."""
        means = np.ones(self.graph.nodes)
        for node in range(1, len(means)):
            own = slice(*self.graph.starts[node : node + 2])
            means[node] = (self.weights[own] * means[self.graph.parents[own]]).sum(axis=1).mean()
        return float(means[-1])

    def best_vector(self) -> tuple[Array, float | None]:
        """The best action that a search finds and, unless that is proved best, a bound on the mean reward."""
        nodes = self.graph.nodes
        budget = int(MAX_OPERATIONS // _SLOT_OPERATIONS * nodes // self.graph.widths.sum())
        search = ArmSearch.of(self.graph, nodes)
        choices = np.zeros(nodes, int)
        proved = best_choices(self.graph, self.weights, search, budget, choices)
        action = self.arms.untouched(1)
        action[0, self._targets] = choices[self._nodes]
        return action, None if proved else float(search.high[-1])


@cached_in_owner
def linear_model(model: IntervenedModel) -> LinearModel | None:
    """That of a bandit with soft arms, finite targets and nothing to observe, if it is linear."""
    arms = model.arms
    is_plain = not (model.sequential or model.roles.observe or model.masked or model.roles.drift or model.roles.bounds)
    if not (arms.soft and is_plain):
        return None
    try:
        return LinearModel(model)
    except NotLinearError:
        return None


def linear_truth(linear: LinearModel) -> Truth:
    """Exact, unless the search runs out of its budget."""
    arms = linear.arms
    actions, bound = (np.arange(len(arms)), None) if len(arms) else linear.best_vector()
    means = linear.means(actions)
    best = float(means.max()) if bound is None else bound
    optimum = Optimum(float(linear.means(arms.untouched(1))[0]), best, best, "exact")
    if bound is not None:
        note = f"The arms are too many to search to the end. The best one found has the mean {means[0]:.6g}."
        optimum = replace(optimum, kind="upper bound", note=note)
    if not np.isfinite([best, optimum.observational]).all():
        return Truth.unavailable("Its means are too large for floating point.")
    truth = Truth(
        optimum,
        random_value=float(means.mean()) if len(arms) else linear.uniform_value(),
        judge=functools.partial(_simple_regret, linear, best),
        best_actions=functools.partial(_best_actions, BestActions({}, actions, near_best(means)[None])),
    )
    if len(arms):
        return replace(truth, situation=((),), table=Regret(best - means[None], np.zeros((1, 1))))
    return replace(truth, regret=functools.partial(_regret, linear, best))


def linear_value(model: IntervenedModel, linear: LinearModel, policy: Policy) -> float:
    """The mean reward of a policy."""
    arms = model.arms
    if isinstance(policy, Uniform) and not len(arms):
        return linear.uniform_value()
    zero = np.zeros(1, np.int32)
    answer = policy.probabilities(Seen(arms, model.observations, zero, None, zero))
    if len(arms):
        return float(answer[0] @ linear.means(np.arange(len(arms))))
    return float(linear.means(arms.check(answer, 1))[0])


def _mean_form(expr: Expr) -> Form:
    """A mechanism's mean given its parents, with the intercept first."""
    mean = mean_system(System({_NODE: expr}, {}), _NODE, set(expr.names)).equations[_NODE + MEAN]
    if mean.sites:
        raise NotLinearError
    return {"": 0.0} | linear_form(mean, {})


def _shifting(name: str, own: Form, form: Form) -> Form:
    """An alternative's form, with the target's `own` in the place of the target."""
    if name not in form:
        return form
    return {key: form.get(key, 0) + form[name] * own.get(key, 0) for key in own | form if key != name}


def _best_actions(best: BestActions, sees_intent: bool) -> list[BestActions]:
    return [best]


def _regret(linear: LinearModel, best: float, values: Mapping[str, Array], actions: Array, noise: Noise) -> Regret:
    return Regret(np.maximum(best - linear.means(actions), 0), np.zeros(len(actions)))


def _simple_regret(linear: LinearModel, best: float, recommend: Recommend, runs: int, steps: int) -> dict[str, Array]:
    zero = np.zeros((1, 1), np.int32)
    return {"simple_regret": np.maximum(best - linear.means(recommend(zero, zero, zero)[0]), 0)}
