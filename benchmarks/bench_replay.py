"""Replay beside simulating the same episodes forward, and the agents that learn in a granted model."""

import numpy as np
from harness import Growth, Job, scaled
from work import experiment

import woulda
from woulda import SCM, Problem
from woulda.envs.rollout import rollout

HIDDEN = ["diabetes", "glucose"]
PAYOUT = np.array([[0.1, 0.5], [0.5, 0.1], [0.4, 0.2], [0.2, 0.4]])  # the greedy casino's, by hidden mood and arm
INTENT = np.array([0, 1, 1, 0])
ONE_EPISODE = (
    "A fixed 4 ms a call, whatever the draws: two thirds of it builds and assembles the elimination for this episode."
)
LONG_FILTER = (
    "An episode is filtered again with more particles if any step leaves too few, and long ones more often do."
)
IN_THE_KERNEL = "Nine tenths is the compiled loop, which also simulates the model and scores every step."
LEARNED = "It fits its model again as its steps grow. The fits, and tabulating each new model, take much of the time."
EVERY_STATE = "It sums over every state, action and next state at each step, where Q-learning updates one number."


def wandering(hidden, horizon=20):
    """A user's own continuous model."""
    equations = {"X": "bernoulli(sigmoid(prev(S)))", "S": "0.5 * prev(S) + X + normal(0, 1)", "Y": "normal(-abs(S), 1)"}
    scm = SCM(initial={"S": "normal(0, 1)"}, equations=equations, hidden=["S"] * hidden)
    return Problem(scm, action="X", reward="Y", observe=[] if hidden else "prev(S)", horizon=horizon)


def replaying(problem, episodes, seed, draws=1):
    log = woulda.collect(problem, "natural", episodes, seed=seed)
    return lambda: woulda.replay(problem, log, "natural", draws=draws, seed=seed)


def replay_job(label, problem, episodes, seed, draws=1, why=""):
    """Both sides play the logging policy, so their episodes are about as long. Replay may take five times as long."""
    name = f"{episodes:,} episodes" if draws == 1 else f"1 episode, {draws:,} times,"
    forward = {"simulating forward": lambda: rollout(problem, "natural", range(episodes * draws), seed).returns(1)}
    return Job(f"replay {name} of {label}", replaying(problem, episodes, seed, draws), forward, 1 / 5, why=why)


def numpy_regret_matching(runs, steps, replays):
    """Written for the greedy casino alone, with its posterior worked out by hand."""
    rng, rows = np.random.default_rng(0), np.arange(runs)
    regrets, lost = np.zeros((runs, 2, 2)), np.zeros(runs)
    for step in range(steps):
        mood = rng.integers(4, size=runs)
        intent, exploring = INTENT[mood], 0 if replays else (step + 1) ** (-1 / 3)
        positive = np.maximum(regrets[rows, intent], 0) + 1e-12
        chances = positive / positive.sum(axis=1, keepdims=True)
        played = (1 - exploring) * chances + exploring / 2
        arm = (rng.random(runs) < played[:, 1]).astype(int)
        paid = rng.random(runs) < PAYOUT[mood, arm]
        lost += 0.3 * (arm == intent)
        if replays:
            one, other = (np.where(paid, PAYOUT[each, arm], 1 - PAYOUT[each, arm]) for each in (intent, 3 - intent))
            guess = np.where(rng.random(runs) * (one + other) < one, intent, 3 - intent)
            cut, level = PAYOUT[guess, arm], rng.random(runs)
            values = np.where(paid, level * cut, cut + level * (1 - cut))[:, None] < PAYOUT[guess]
        else:
            values = (arm[:, None] == (0, 1)) * paid[:, None] / played
        regrets[rows, intent] += values - (chances * values).sum(axis=1, keepdims=True)


def numpy_planning(runs, steps):
    rng, earned, lost = np.random.default_rng(0), np.zeros(runs), np.zeros(runs)
    means = np.array([PAYOUT[intent == INTENT].mean(axis=0) for intent in (0, 1)])
    best, gaps = means.argmax(axis=1), means.max(axis=1, keepdims=True) - means
    for _ in range(steps):
        mood = rng.integers(4, size=runs)
        intent = INTENT[mood]
        arm = best[intent]
        earned += rng.random(runs) < PAYOUT[mood, arm]
        lost += gaps[intent, arm]


def replay_jobs(seed):
    sepsis, gumbel = (Problem.load("sepsis", hide=HIDDEN, coupling=each) for each in ("categorical", "gumbel_max"))
    yield replay_job("greedy casino", Problem.load("greedy-casino"), 200_000, seed)
    yield replay_job("medical, 20 steps", Problem.load("medical", horizon=20), 10_000, seed)
    yield replay_job("sepsis, state hidden", sepsis, 10_000, seed)
    yield replay_job("sepsis, state hidden, Gumbel-max", gumbel, 10_000, seed)
    yield replay_job("sepsis, state hidden", sepsis, 1, seed, draws=200, why=ONE_EPISODE)
    regime = Problem.load("treatment-regime")
    why = "Half is the exact posterior of the hidden value, and a fifth goes on finding the logged values' places."
    yield replay_job("treatment-regime, 1,000 hidden values", regime, 100_000, seed, why=why)
    yield replay_job("oil-wildcatter, 2 decisions", Problem.load("oil-wildcatter"), 200_000, seed)
    yield replay_job("a continuous model", wandering(hidden=False), 10_000, seed)
    why = "A fixed 3 ms a call, spread over reading the log, solving each equation for its noise and the rollout."
    yield replay_job("a continuous model", wandering(hidden=False), 1, seed, draws=200, why=why)
    yield Job("replay 200 episodes of a continuous model by particles", replaying(wandering(True), 200, seed), limit=1)

    def hidden_values(n):
        return replaying(Problem.load("treatment-regime", points=200 * n), 10_000, seed)

    yield Growth("episodes replayed", lambda n: replaying(sepsis, 5000 * n, seed))
    yield Growth("draws of a replay", lambda n: replaying(sepsis, 10, seed, draws=500 * n))
    yield Growth(
        "steps in a replayed episode", lambda n: replaying(Problem.load("medical", horizon=200 * n), 200, seed)
    )
    yield Growth(
        "steps in a particle filter", lambda n: replaying(wandering(True, horizon=20 * n), 20, seed), why=LONG_FILTER
    )
    yield Growth("hidden values in a replay", hidden_values)


def agent_jobs(seed):
    casino, sepsis = Problem.load("greedy-casino"), Problem.load("sepsis", hide=HIDDEN)
    for runs in (1, 1000):
        for replays, steps in ((False, 2000), (True, 2000)):
            ours = experiment(casino, {"name": "counterfactual-regret", "model": replays}, runs, steps, seed)
            peer = {"NumPy": lambda sizes=(runs, steps, replays): numpy_regret_matching(*sizes)}
            name = f"counterfactual-regret by {'replay' if replays else 'weights'}, {runs:,} x {steps:,} steps"
            yield Job(name, ours, peer, why=IN_THE_KERNEL)
        peer = {"NumPy": scaled(lambda runs=runs: numpy_planning(runs, 1000), 10)}
        ours = experiment(casino, "model-planning", runs, 10_000, seed)
        yield Job(f"model-planning, {runs:,} x 10,000 steps", ours, peer)
    for agent in ("cf-gps", "gps-like", "mb-ps"):
        search = experiment(sepsis, agent, 1, 20_000, seed)
        yield Job(f"{agent} on sepsis, 20,000 real steps", search, limit=2, repeats=1, why=LEARNED)
    inventory, replay = Problem.load("inventory", horizon=5), {"name": "counterfactual-regret", "model": True}
    for problem, rival in (
        (casino, "thompson"),
        (Problem.load("medical", horizon=3), "q-learning"),
        (inventory, "q-learning"),
        (Problem.load("random-mdp", horizon=4), "q-learning"),
    ):
        ours, theirs = (experiment(problem, agent, 100, 30_000, seed) for agent in (replay, rival))
        name = f"counterfactual-regret by replay on {problem.name}, 100 x 30,000 steps"
        yield Job(name, ours, {rival: theirs}, target=1 / 5, why=EVERY_STATE)
    learned = experiment(inventory, replay | {"model": "learned"}, 1, 3000, seed)
    yield Job("counterfactual-regret with a learned model on inventory, 3,000 steps", learned, limit=2)
    yield Growth("runs of cf-gps", lambda n: experiment(inventory, "cf-gps", n, 2000, seed))
    yield Growth("runs of counterfactual-regret", lambda n: experiment(inventory, replay, 100 * n, 200, seed))

    experiment("po-sokoban", "cf-gps", 1, 200, seed)()  # compiles the kernels, and imports torch
    search = experiment("po-sokoban", "cf-gps", 1, 200_000, seed)
    yield Job("cf-gps on po-sokoban, 200,000 real steps", search, limit=10, repeats=0)


def jobs(seed):
    yield from replay_jobs(seed)
    yield from agent_jobs(seed)
