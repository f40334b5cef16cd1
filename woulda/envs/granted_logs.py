"""The logs that a study grants: drawn afresh for each run, from streams of their own."""

import math

import numpy as np

from woulda._base.arrays import Array
from woulda.envs.briefing import Logs, LogSizes, Records
from woulda.envs.played import ARM, PHASE
from woulda.envs.problem import Problem
from woulda.envs.rollout import rollout, take
from woulda.envs.step import Step
from woulda.errors import WouldaError
from woulda.scm_core.finite.elimination import TooWideError, joint
from woulda.scm_core.noise import noise_key

MAX_OUTCOMES = 100_000  # of one step of a bandit, for its logs to be kept as counts
MAX_LOGGED_EPISODES = 2_000_000  # of one run, where logs are not counts
MAX_LOGGED_NUMBERS = 200_000_000  # in those episodes


def grant_logs(problem: Problem, sizes: LogSizes, runs: range, seed: int) -> Logs:
    """Each run's logs. They do not depend on the batch."""
    if logged_numbers(problem, sizes) > MAX_LOGGED_NUMBERS:
        raise WouldaError(
            f"Each run's logs of {problem.name!r} would hold about {logged_numbers(problem, sizes):,} numbers, and the "
            f"limit is {MAX_LOGGED_NUMBERS:,}. Ask for fewer episodes."
        )
    observational, experimental = (_records(problem, *kind, sizes.expected, runs, seed) for kind in _kinds(sizes))
    return Logs(observational, experimental, sizes.expected)


def logged_numbers(problem: Problem, sizes: LogSizes) -> int:
    """About how many numbers the logs of one run hold. An episode that can end early counts as at most 100 steps."""
    longest = problem.horizon or problem.time_limit or 100
    length, steps = min(longest, 100) if problem.roles.terminal else longest, 0
    for _, policy, episodes in _kinds(sizes):
        outcomes = _outcomes(problem, policy)
        steps += len(outcomes[1]) if outcomes else episodes * length
    return steps * _step_numbers(problem)


def _step_numbers(problem: Problem) -> int:
    return 8 + len(problem.feedback) + 2 * problem.observations.width


def _kinds(sizes: LogSizes) -> list[tuple[str, str, int]]:
    """The stream, the policy and the number of episodes of each kind of log."""
    return [("observational", "natural", sizes.observational), ("experimental", "uniform", sizes.experimental)]


def _records(
    problem: Problem, stream: str, policy: str, episodes: int, expected: bool, runs: range, seed: int
) -> Records:
    outcomes = _outcomes(problem, policy)
    if outcomes is None and expected:
        raise WouldaError(
            f"Expected counts need a finite bandit with at most {MAX_OUTCOMES:,} outcomes of a step, which "
            f"{problem.name!r} is not. Remove expected = true, to sample the logs."
        )
    if outcomes is None:
        if episodes > MAX_LOGGED_EPISODES:
            raise WouldaError(
                f"Logs of {problem.name!r} can have at most {MAX_LOGGED_EPISODES:,} episodes. Ask for fewer."
            )
        drawn = max(episodes, 1)  # Even an empty log has the right columns.
        # Numbers that keep every logged episode in a drifting problem's first phase.
        number = np.arange(drawn) * (problem.played.period * problem.played.phases)
        lanes, numbers = np.repeat(runs, drawn), np.tile(number, len(runs))
        most_steps = len(runs) * MAX_LOGGED_NUMBERS // _step_numbers(problem)
        log = rollout(problem, policy, lanes, seed, most_steps=most_steps, stream=stream, episode=numbers)
        rows = slice(None) if episodes else np.arange(0)
        return Records(len(runs), log.episode[rows] // drawn, np.ones(len(log.episode))[rows], take(log.steps, rows))
    steps, chance = outcomes
    if expected or not episodes:
        counts = np.tile(episodes * chance, (len(runs), 1))
    else:
        key = int(noise_key(seed, stream)) % 2**64
        counts = np.array([np.random.default_rng([key, run]).multinomial(episodes, chance) for run in runs], float)
    run, outcome = np.nonzero(counts)
    return Records(len(runs), run.copy(), counts[run, outcome], take(steps, outcome))


def _outcomes(problem: Problem, policy: str) -> tuple[Step, Array] | None:
    """Every possible step of a small finite bandit, with its probability under a policy."""
    if ("outcomes", policy) not in problem.derived:
        try:
            problem.derived["outcomes", policy] = _enumerate(problem, policy)
        except TooWideError:
            problem.derived["outcomes", policy] = None
    outcomes: tuple[Step, Array] | None = problem.derived["outcomes", policy]
    return outcomes


def _enumerate(problem: Problem, policy: str) -> tuple[Step, Array] | None:
    played, arms = problem.played, len(problem.arms)
    names = list(dict.fromkeys([ARM, *problem.roles.observe, problem.roles.reward, *problem.feedback]))
    network = played.network
    if problem.sequential or not network.covers([*names, played.intent or ARM]):
        return None
    if max(math.prod(network.sizes(names)), arms**2 * bool(played.intent)) > 100 * MAX_OUTCOMES:
        return None
    weights: list[tuple[tuple[str, ...], Array]] = [((PHASE,), np.eye(played.phases)[0])] * (PHASE in network.nodes)
    if policy == "uniform":
        weights.append(((ARM,), np.ones(arms)))
    else:
        weights.append(((played.intent, ARM), np.eye(arms)) if played.intent else ((ARM,), np.arange(arms) == 0))
    table = joint(network, names, weights)
    cells = np.nonzero(table)
    if (rows := len(cells[0])) > MAX_OUTCOMES:
        return None
    values = {name: network.values[name][cell] for name, cell in zip(names, cells, strict=True)}
    obs, feedback = problem.observations.encode(values, rows), {name: values[name] for name in problem.feedback}
    action, reward, ended = cells[0].astype(np.int32), values[problem.roles.reward].astype(float), np.ones(rows, bool)
    step = Step(obs, None, action, reward, feedback, obs, None, ended, ~ended, np.zeros(rows, np.int32))
    return step, table[cells] / table.sum()
