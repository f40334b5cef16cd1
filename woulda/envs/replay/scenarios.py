"""From what was seen to the luck behind it, and from that luck to new episodes."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from woulda._base.arrays import Array
from woulda.envs.problem import Problem
from woulda.envs.replay import finite, weighted
from woulda.envs.replay.history import History, ImpossibleError
from woulda.envs.rollout import Episodes, Policy, rollout
from woulda.envs.simulator import Scenario, simulate
from woulda.scm_core.finite.elimination import TooWideError
from woulda.scm_core.language.expression import previous
from woulda.scm_core.noise import AddressedNoise

STREAM = "model"


def abduct(
    problem: Problem, history: History, runs: Any, seed: int, episode: Any = 0, thorough: bool = False
) -> Scenario:
    """One draw from the posterior of each episode's start and noise, by the problem's own hook if it has one.

    A draw depends only on its episode, the seed, and its numbers in `runs` and `episode`. Noise that the evidence does
    not bear on is left out, so the simulator draws it from the prior. An `ImpossibleError` lists more of the
    impossible episodes if the search is `thorough`.

    >>> casino = Problem.load("inevitable-regret")
    >>> lost = History.of(casino, rollout(casino, "natural", range(3), seed=0).steps, natural=True)
    >>> luck = abduct(casino, lost, range(3), seed=1)
    >>> again(casino, luck, lambda obs, intent, t: 1 - lost.action, range(3), seed=1).returns(1).tolist()
    [1.0, 1.0, 1.0]
    """
    address = np.zeros((3, len(history)), np.int32)
    address[0], address[1] = runs, episode
    if problem.hooks.posterior:
        scenario: Scenario = problem.hooks.posterior(history, AddressedNoise(seed, "posterior", address))
        return scenario
    if finite.suits(problem, history):
        with contextlib.suppress(TooWideError):
            return finite.posterior(problem, history, address, seed)
    return weighted.posterior(problem, history, address, seed, thorough)


def abduct_where_possible(problem: Problem, history: History, runs: Any, seed: int, episode: Any) -> Scenario:
    """`abduct`, but an episode that the model calls impossible gets a draw from the prior.

    It is for agents, whose model may be wrong about what really happened.
    """
    count = len(history)
    runs, episode = np.broadcast_to(runs, count), np.broadcast_to(episode, count)
    kept, found = np.arange(count), Scenario()
    numbered = some = replace(history, names=kept)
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
    state = tuple(map(previous, found.start))
    prior, start = simulate(problem, runs, seed, stream=STREAM, episode=episode, record=state), {}
    for name, given in found.start.items():
        drawn = prior.peek(previous(name))
        start[name] = drawn.astype(np.result_type(drawn, given))
        start[name][kept] = given
    return Scenario(noise, start)


def again(problem: Problem, scenario: Scenario, policy: Policy | str, runs: Any, seed: int, **options: Any) -> Episodes:
    """Play each scenario under a policy. Lanes that share their numbers also share the noise that was left out."""
    return rollout(problem, policy, runs, seed, stream=STREAM, scenario=scenario, **options)


def repeated(scenario: Scenario, times: int) -> Scenario:
    """Each scenario several times, side by side."""

    def spread(arrays: Mapping[str, Array]) -> dict[str, Array]:
        return {name: np.repeat(values, times, axis=0) for name, values in arrays.items()}

    return Scenario(spread(scenario.noise), spread(scenario.start))


def as_logged(history: History) -> Policy:
    """The policy that does again what was done. It needs the intent.

    An imposed action is repeated. A natural one, or one past the log's end, is whatever comes naturally now.
    """

    def act(obs: Array, intent: Array | None, t: Array) -> Array:
        assert intent is not None
        rows = history.starts + np.minimum(t, history.lengths - 1)
        imposed = (t < history.lengths) & ~history.natural[rows]
        return np.where(imposed if intent.ndim == 1 else imposed[:, None], history.action[rows], intent)

    return act
