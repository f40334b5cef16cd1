"""Replay: from what was seen to the exogenous noise behind it, and from that noise to new episodes."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from woulda._base.arrays import Array
from woulda.envs.arms import joint_actions
from woulda.envs.episodes import Episodes
from woulda.envs.policies import NumberedPolicy, Policy, PolicyLike
from woulda.envs.problem import Problem
from woulda.envs.replay import finite, kinds, weighted
from woulda.envs.replay.history import History, ImpossibleError
from woulda.envs.rollout import rollout
from woulda.envs.simulator import Options, Scenario
from woulda.envs.situations import Seen
from woulda.scm_core.finite.elimination import TooWideError
from woulda.scm_core.kernels import EPISODE, RUN
from woulda.scm_core.language.expression import previous
from woulda.scm_core.noise import AddressedNoise

STREAM = "model"


def abduct(
    problem: Problem,
    history: History,
    runs: Sequence[int] | Array | int,
    seed: int,
    episode: Array | int = 0,
    thorough: bool = False,
) -> Scenario:
    """One draw from the posterior of each episode's start and noise, by the problem's own hook if it has one.

    A draw depends only on its episode, the seed, and its numbers in `runs` and `episode`. Noise that the evidence does
    not bear on is left out, so the simulator draws it from the prior. An `ImpossibleError` lists more of the
    impossible episodes if the search is `thorough`.

    >>> casino = Problem.load("inevitable-regret")
    >>> lost = History.of(casino, rollout(casino, "natural", range(3), seed=0))
    >>> noise = abduct(casino, lost, range(3), seed=1)
    >>> again(casino, noise, lambda obs, intent, t: 1 - lost.action, range(3), seed=1).returns(1).tolist()
    [1.0, 1.0, 1.0]
    """
    address = np.zeros((3, len(history)), np.int32)
    address[RUN] = runs
    address[EPISODE] = episode
    if problem.hooks.posterior:
        return problem.hooks.posterior(history, AddressedNoise(seed, "posterior", address))
    if not (history.seen or history.choices):  # before a first decision that sees nothing
        return Scenario()
    if finite.suits(problem.intervened, history):
        with contextlib.suppress(TooWideError):
            return finite.posterior(problem.intervened, history, address, seed)
    return weighted.posterior(problem.intervened, history, address, seed, thorough)


def abduct_where_possible(
    problem: Problem, history: History, runs: Array | int, seed: int, episode: Array | int
) -> Scenario:
    """`abduct`, but an episode that the model calls impossible gets a draw from the prior.

    It is for agents, whose model may be wrong about what really happened.
    """
    count = len(history)
    runs = np.broadcast_to(runs, count)
    episode = np.broadcast_to(episode, count)
    kept = np.arange(count)
    found = Scenario()
    numbered = replace(history, names=kept)
    some = numbered
    while len(kept):
        try:
            found = abduct(problem, some, runs[kept], seed, episode[kept], thorough=True)
            break
        except ImpossibleError as error:
            kept = np.setdiff1d(kept, error.episodes)
            some = numbered.take(kept)
    if len(kept) == count:
        return found
    noise = {site: np.full((count, *given.shape[1:]), np.nan) for site, given in found.noise.items()}
    for site, given in found.noise.items():
        noise[site][kept] = given
    prior = problem.simulate(runs, seed, Options(STREAM, episode, record=tuple(map(previous, found.start))))
    start = {}
    for name, given in found.start.items():
        drawn = prior.peek(previous(name))
        start[name] = drawn.astype(np.result_type(drawn, given))
        start[name][kept] = given
    return Scenario(noise, start)


def again(
    problem: Problem,
    scenario: Scenario,
    policy: PolicyLike | Policy,
    runs: Sequence[int] | Array,
    seed: int,
    options: Options | None = None,
    cut_at: Array | None = None,
) -> Episodes:
    """Play each scenario under a policy. Lanes that share their numbers also share the noise that was left out."""
    options = (options or Options())._replace(stream=STREAM, scenario=scenario)
    return rollout(problem, policy, runs, seed, options, cut_at=cut_at)


def repeated(scenario: Scenario, times: int) -> Scenario:
    """Each scenario several times, side by side."""
    return Scenario(
        {site: np.repeat(draws, times, axis=0) for site, draws in scenario.noise.items()},
        {name: np.repeat(values, times, axis=0) for name, values in scenario.start.items()},
    )


def replayed_numbers(problem: Problem) -> int:
    """About how many numbers the variables and the noise of one replayed step hold."""
    model = problem.intervened
    gumbels = sum(2 * len(node.values) for node in model.network.nodes.values() if node.kind == "gumbel_max")
    return gumbels + sum(values[0].size for values in model.probe.values())


def require_natural(problem: Problem, history: History, reads_intent: bool, decisions: Sequence[int] = (0,)) -> None:
    """Refuse actions that the model fits far better as imposed, unless the replay would be the same either way."""
    by_particles = problem.hooks.posterior is None
    kinds.require_natural(problem.intervened, history, decisions, reads_intent, by_particles)


class AsLogged(NumberedPolicy):
    """The policy that does again what was done, with one row for each episode.

    An imposed action is repeated. A natural one, or one past the log's end, is whatever comes naturally now.
    """

    reads_intent = True
    reads_t = True

    def __init__(self, history: History) -> None:
        self._history = history

    def answer(self, seen: Seen) -> Array:
        assert seen.intent is not None
        history = self._history
        if history.turns is None:
            rows = history.starts + np.minimum(seen.t, history.lengths - 1)
            imposed = (seen.t < history.lengths) & ~history.natural[rows]
            logged = history.action[rows]
        else:
            turn = int(seen.t[0])  # The rows are in step, since all episodes are equally long.
            imposed = ~history.turns[turn].natural
            logged = joint_actions(seen.arms, turn, history.turns[turn].action)
        return np.where(imposed if len(seen.arms) else imposed[:, None], logged, seen.intent)

    def for_rows(self, rows: Array) -> Policy:
        return AsLogged(self._history.take(rows))
