"""Confounded logs in RL: DOVI and shaping beside causalrl and NumPy, and offline deep Q-learning beside d3rlpy.

causalrl's `DOVI` is another algorithm, which caps rewards at their bounds. It does about as much work as ours.
"""

import functools
import logging

import causalrl
import d3rlpy
import numpy as np
import structlog
from causalrl.data.dataset import ConfoundedTrajectoryDataset, Transition
from harness import Growth, Job, scaled
from work import experiment

import woulda
from woulda.envs.offline_data import LogSizes, grant_logs

LOGGED = 1000
STEPS = 2000
UPDATES = 1500
CELLS = 10

PLAYING = (
    "Nearly half is the loop that plays and keeps regret, and a sixth is drawing each run's logs from its own seed."
)


def crossing_logs(rng, runs):
    tide = rng.random((runs, LOGGED)) < 0.3
    ford = tide ^ (rng.random(tide.shape) < 0.1)
    return tide, ford, rng.random(tide.shape) < np.where(ford, 0.1 + 0.8 * tide, 0.6)


def numpy_dovi(runs, seed):
    """The back-door form as counts, across runs, planning at the same steps. It keeps no regret or curves."""
    rng, rows, due = np.random.default_rng(seed), np.arange(runs), 0
    tide, ford, arrived = crossing_logs(rng, runs)
    stratum = (4 * rows[:, None] + 2 * ford + tide).ravel()
    counts, totals = (np.bincount(stratum, each, 4 * runs).reshape(runs, 2, 2) for each in (None, arrived.ravel()))
    law = counts.sum(axis=1, keepdims=True) / LOGGED
    plays = 1 / (law**2 / counts).sum(axis=2)
    paid = plays * (law * totals / counts).sum(axis=2)
    for step in range(STEPS):
        if step >= due:
            due, mean, rate = step + max(1, step // 20), paid / plays, 0.5 * np.log(2 + LOGGED + step) / plays
            action = (mean + np.sqrt(mean * (1 - mean) * rate) + rate).argmax(axis=1)
        luck = rng.random((2, runs))
        plays[rows, action] += 1
        paid[rows, action] += luck[1] < np.where(action, 0.1 + 0.8 * (luck[0] < 0.3), 0.6)


def causalrl_dovi(seed):
    rng = np.random.default_rng(seed)
    _, (ford,), (arrived,) = crossing_logs(rng, 1)
    logged = [Transition(0, int(action), float(paid), 0, True) for action, paid in zip(ford, arrived, strict=True)]
    agent = causalrl.DOVI(1, 2, horizon=1, seed=seed)
    agent.ingest_offline(ConfoundedTrajectoryDataset(logged, 1, 2))
    for tide, luck in rng.random((STEPS, 2)).tolist():
        action = agent.act({"state": 0})
        agent.update({"state": 0}, action, float(luck < (0.1 + 0.8 * (tide < 0.3) if action else 0.6)))


def chain():
    """Step back or on, to a prize at the end: causalrl's shaping takes only MDPs with no noise."""
    scm = woulda.SCM(
        values={"S": list(range(CELLS + 1))},
        initial={"S": "0"},
        equations={"X": "bernoulli(0.9)", "S": f"min(max(prev(S) + 2 * X - 1, 0), {CELLS})", "Y": f"S == {CELLS}"},
    )
    ours = woulda.Problem(scm, action="X", reward="Y", observe="prev(S)", terminal="Y", discount=0.9, time_limit=40)
    moves = {(cell, on): min(max(cell + 2 * on - 1, 0), CELLS) for cell in range(CELLS + 1) for on in (0, 1)}
    prizes = {key: float(target == CELLS) for key, target in moves.items()}
    return ours, causalrl.TabularMDP(CELLS + 1, 2, moves, prizes, frozenset([CELLS]), 0.9)


def causalrl_shaping(mdp, steps, seed):
    """It is given the model for its potential, and reads no logs. No episode can end within `CELLS - 1` steps."""
    length = CELLS - 1
    causalrl.q_learning(
        mdp, episodes=steps // length, potential=causalrl.causal_potential(mdp), max_steps=length, seed=seed
    )


def d3rlpy_dqn(log, seed):
    """The same layers, minibatch and updates. It only trains, and plays no test episodes."""
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.ERROR))
    d3rlpy.seed(seed)
    steps = log.steps
    data = d3rlpy.dataset.MDPDataset(
        steps.obs.astype(np.float32), steps.action, steps.reward, steps.terminated, steps.truncated
    )
    layers = d3rlpy.models.VectorEncoderFactory([64, 64])
    dqn = d3rlpy.algos.DQNConfig(batch_size=64, encoder_factory=layers, target_update_interval=15).create()
    dqn.fit(data, UPDATES, UPDATES, show_progress=False, logger_adapter=d3rlpy.logging.NoopAdapterFactory())


def jobs(seed):
    crossing, logs = woulda.Problem.load("crossing"), {"observational": LOGGED}
    for runs in 1, 200:
        peers = {
            "NumPy across runs": functools.partial(numpy_dovi, runs, seed),
            "causalrl": scaled(functools.partial(causalrl_dovi, seed), runs),
        }
        ours = experiment(crossing, "dovi", runs, STEPS, seed, logs=logs)
        yield Job(f"dovi on the crossing, {runs} x {STEPS:,} steps", ours, peers, why=PLAYING)
    problem, mdp = chain()
    shaped = {"name": "q-learning", "logs": True, "shaping": "causal"}
    for runs in 1, 100:
        ours = experiment(problem, shaped, runs, 18_000, seed, logs={"observational": 100})
        peer = scaled(functools.partial(causalrl_shaping, mdp, 18_000, seed), runs)
        yield Job(f"shaped Q-learning on a chain, {runs} x 18,000 steps", ours, {"causalrl": peer})
    pole, logs = woulda.Problem.load("windy-cartpole"), {"observational": 50}
    peer = functools.partial(d3rlpy_dqn, grant_logs(pole, LogSizes(**logs), range(1), seed).observational, seed)
    for runs in 1, 10:
        ours = experiment(pole, "offline-dqn", runs, 0, seed, logs=logs)
        name = f"offline-dqn on windy-cartpole, {runs} x {UPDATES:,} updates"
        yield Job(name, ours, {"d3rlpy": scaled(peer, runs)}, repeats=1)
    walk = woulda.Problem.load("robot-walk")
    yield Growth(
        "dovi, logged episodes from 500", lambda k: experiment(walk, "dovi", 4, 100, logs={"observational": 500 * k})
    )
