"""The linear, Bayesian-optimisation and Stable-Baselines3 agents through `woulda.run`, beside their libraries alone."""

import gymnasium
import numpy as np
import stable_baselines3
from bayes_opt import BayesianOptimization, acquisition
from harness import Growth, Job, scaled
from mabwiser.mab import MAB, LearningPolicy
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import DummyVecEnv
from work import experiment

from woulda import SCM, Problem

STEPS, TRIALS, TRIAL_STEPS = 500, 40, 10
DEEP = {  # the problem, its id, the steps, and options under which both sides do the same learning
    "ppo": ("medical", "Medical", 4096, {"n_envs": 8, "n_steps": 64}),
    "a2c": ("medical", "Medical", 8000, {"n_envs": 8}),
    "dqn": ("medical", "Medical", 2000, {"n_envs": 1, "buffer_size": 2000, "target_update_interval": 20}),
    "sac": ("cbo-toy", "CboToy", 200, {"n_envs": 1, "buffer_size": 200}),
}
FAST_STEPS = 2048
FAST = dict.fromkeys(["medical", "windy-cartpole", "shaky-hand"], "")  # the problems of `fast-ppo`, and what slows it
FAST["sepsis"] = "Its 1,440 observations give each run 193,000 weights, which every step of Adam reads and writes."
SAME_LIBRARY = (
    "Both sides run the same library, whose networks take about 90% of the time. Only the rest is the environment's."
)
SCORING = (
    "Observations that are vectors take a Python call at each step. Much of the rest is the agent's final test, the "
    "estimated optima and regret, which the reference reads off one matrix product."
)

BENT = "The peer is plain LinUCB. Most of our time goes on learning the priors of over twice as many slopes."


def linear_bandit(slopes):
    """Each arm's mean reward is its row of `slopes` times standard normal features."""
    arms, features = slopes.shape
    mean = " + ".join(f"slopes[X][{each}] * F[{each}]" for each in range(features))
    equations = {"F": f"normal(0, 1, shape=[{features}])", "X": "0", "Y": f"normal({mean}, 1)"}
    scm = SCM(constants={"slopes": slopes}, values={"X": list(range(arms))}, equations=equations)
    return Problem(scm, action="X", reward="Y", observe=["F"])


def numpy_linear(slopes, runs, thompson):
    rng, rows, (arms, features) = np.random.default_rng(0), np.arange(runs), slopes.shape
    covariance, moments = np.tile(np.eye(features + 1), (runs, arms, 1, 1)), np.zeros((runs, arms, features + 1))
    seen, regret = np.ones((runs, features + 1)), np.zeros(runs)
    for _ in range(STEPS):
        seen[:, 1:] = rng.standard_normal((runs, features))
        lever, means = np.einsum("raij,rj->rai", covariance, seen), seen[:, 1:] @ slopes.T
        variance, width = np.einsum("rai,ri->ra", lever, seen), rng.standard_normal((runs, arms)) if thompson else 1
        arm = (np.einsum("rai,rai->ra", lever, moments) + width * np.sqrt(variance)).argmax(axis=1)
        pulled = lever[rows, arm] / np.sqrt(1 + variance[rows, arm, None])
        covariance[rows, arm] -= pulled[:, :, None] * pulled[:, None, :]
        moments[rows, arm] += (means[rows, arm] + rng.standard_normal(runs))[:, None] * seen
        regret += means.max(axis=1) - means[rows, arm]


def mabwiser_linear(slopes, thompson):
    rng, (arms, features) = np.random.default_rng(0), slopes.shape
    bandit = MAB(list(range(arms)), LearningPolicy.LinTS() if thompson else LearningPolicy.LinUCB())
    bandit.fit([0], [0.0], np.zeros((1, features + 1)))
    for _ in range(STEPS // 5):
        seen = np.append(1, rng.standard_normal(features))[None]
        arm = bandit.predict(seen)
        bandit.partial_fit([arm], [slopes[arm] @ seen[0, 1:] + rng.standard_normal()], seen)


def library_optimisation(seed):
    rng = np.random.default_rng(seed)

    def trial(x, z):
        return np.exp(-z / 20) - np.cos(z) + rng.standard_normal(TRIAL_STEPS).mean()

    improvement = acquisition.ExpectedImprovement(xi=0)
    search = BayesianOptimization(trial, {"x": (-5, 5), "z": (-5, 20)}, improvement, random_state=seed, verbose=0)
    search.maximize(init_points=1, n_iter=TRIALS - 1)


def library_alone(algorithm, seed):
    _, name, steps, options = DEEP[algorithm]
    options = dict(options)
    envs = DummyVecEnv([lambda: gymnasium.make(f"woulda:woulda/{name}-v0")] * options.pop("n_envs"))
    model = getattr(stable_baselines3, algorithm.upper())("MlpPolicy", envs, seed=seed, device="cpu", **options)
    model.set_logger(Logger(None, []))
    model.learn(steps)


def fast_ppo_jobs(seed):
    """`ppo` plays its runs one after another, so two of them stand for 32."""
    for name, why in FAST.items():
        problem = Problem.load(name)
        for runs, timed_runs, target in [(1, 1, 1), (32, 2, 10)]:
            ours = experiment(problem, "fast-ppo", runs, FAST_STEPS, seed)
            peer = {"ppo": scaled(experiment(problem, "ppo", timed_runs, FAST_STEPS, seed), runs / timed_runs)}
            yield Job(f"fast-ppo on {name}, {runs} x {FAST_STEPS:,} steps", ours, peer, target, repeats=1, why=why)
    yield Growth("runs of fast-ppo", lambda n: experiment("medical", "fast-ppo", 8 * n, 512, seed))


def jobs(seed):
    rng = np.random.default_rng(seed)
    slopes = rng.normal(0, 0.3, (8, 10))
    problem = linear_bandit(slopes)
    for agent, thompson in (("linucb", False), ("linear-thompson", True)):
        for runs in (1, 256):
            peers = {
                "mabwiser": scaled(lambda thompson=thompson: mabwiser_linear(slopes, thompson), 5 * runs),
                "NumPy": lambda sizes=(runs, thompson): numpy_linear(slopes, *sizes),
            }
            ours = experiment(problem, agent, runs, STEPS, seed)
            yield Job(f"{agent}, 8 arms, 10 features, {runs} x {STEPS} steps", ours, peers, why=SCORING, repeats=1)
    peers = {
        "mabwiser": scaled(lambda: mabwiser_linear(slopes, False), 5 * 256),
        "NumPy": lambda: numpy_linear(slopes, 256, False),
    }
    ours = experiment(problem, "auto", 256, STEPS, seed)
    yield Job(f"auto beside LinUCB, 8 arms, 10 features, 256 x {STEPS} steps", ours, peers, why=BENT, repeats=1)

    def features(n):
        return experiment(linear_bandit(rng.normal(0, 0.3, (8, 10 * n))), "linucb", 16, 100, seed)

    yield Growth("features of linucb", features, needed=100)
    yield Growth("runs of linucb", lambda n: experiment(problem, "linucb", 128 * n, 50, seed))
    toy, peer = Problem.load("cbo-toy"), {"bayesian-optimization": lambda: library_optimisation(seed)}
    for agent in ("bo", "cbo"):
        ours = experiment(toy, {"name": agent, "trials": TRIALS}, 1, TRIALS * TRIAL_STEPS, seed)
        yield Job(f"{agent} on cbo-toy, {TRIALS} trials", ours, peer, repeats=1)
    yield Growth("runs of cbo", lambda n: experiment(toy, {"name": "cbo", "trials": 10}, n, 100, seed))
    for algorithm, (name, _, steps, options) in DEEP.items():
        ours = experiment(Problem.load(name), {"name": algorithm, **options}, 1, steps, seed)
        peer = {"Stable-Baselines3 on a DummyVecEnv": lambda algorithm=algorithm: library_alone(algorithm, seed)}
        yield Job(f"{algorithm} on {name}, {steps:,} steps", ours, peer, repeats=1, why=SAME_LIBRARY)
    yield Growth("runs of a2c", lambda n: experiment("medical", "a2c", n, 800, seed))
    yield from fast_ppo_jobs(seed)
