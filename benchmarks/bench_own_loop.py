"""`act` and `update` of `woulda.make_agent` in a loop with inline rewards, beside causalrl, MABWiser and NumPy."""

from functools import partial

import gymnasium
import numpy as np
from bench_bandits import bandit
from causalrl.agents.bandits import CausalThompsonSampling, NaiveThompsonSampling
from causalrl.agents.baselines import OnlineOnlyUCB
from harness import Job, scaled
from mabwiser.mab import MAB, LearningPolicy
from stable_baselines3 import PPO

import woulda

STEPS = 20_000
PPO_STEPS = 2048
UNCHECKED = "Half of our time is the environment, which both sides step. The peer checks no argument."
SAME_LIBRARY = "Both run torch on one row at a time. We also check each step, and hand it between two threads."


def ours(agent, means, coins):
    for intent, coin in coins:
        action = agent.act(intent=intent)
        agent.update(intent=intent, action=action, reward=coin < means[action])


def causalrl(agent, means, coins):
    for intent, coin in coins:
        obs = {"intuition": intent, "state": 0}
        action = agent.act(obs)
        agent.update(obs, action, coin < means[action])


def mabwiser(policy, means, coins):
    learner = MAB(list(range(len(means))), policy)
    learner.fit([0], [0])
    for _, coin in coins:
        arm = learner.predict()
        learner.partial_fit([arm], [int(coin < means[arm])])


def our_lines(agent, contexts):
    for context in contexts:
        action = agent.act(context, 0)
        agent.update(obs=context, intent=0, action=action, reward=float(context[0] * action > 0))


def mabwiser_lines(arms, contexts):
    learner = MAB(list(range(arms)), LearningPolicy.LinUCB())
    learner.fit([0], [0], contexts[:1])
    for context in contexts:
        arm = learner.predict(context[None])
        learner.partial_fit([arm], [float(context[0] * arm > 0)], context[None])


def our_episodes(agent, env, steps):
    obs, _ = env.reset(seed=0)
    for _ in range(steps):
        action = agent.act(obs)
        after, reward, terminated, truncated, _ = env.step(action)
        agent.update(obs=obs, action=action, reward=reward, next_obs=after, terminated=terminated, truncated=truncated)
        obs = env.reset()[0] if terminated or truncated else after


def numpy_q_learning(env, steps):
    q, rng = np.zeros((env.observation_space.n, env.action_space.n)), np.random.default_rng(0)
    obs, _ = env.reset(seed=0)
    for _ in range(steps):
        best = np.flatnonzero(q[obs] == q[obs].max())
        action = int(rng.integers(q.shape[1]) if rng.random() < 0.1 else best[int(rng.random() * len(best))])
        after, reward, terminated, truncated, _ = env.step(action)
        q[obs, action] += 0.1 * (reward + (not terminated) * 0.99 * q[after].max() - q[obs, action])
        obs = env.reset()[0] if terminated or truncated else after


def jobs(seed):
    rng = np.random.default_rng(seed)
    coins = list(zip(rng.integers(2, size=STEPS).tolist(), rng.random(STEPS).tolist(), strict=True))

    def loop(agent, problem, means):
        return lambda: ours(woulda.make_agent(agent, problem, STEPS), means, coins)

    def slow_peer(policy, means):
        return scaled(partial(mabwiser, policy, means, coins[: STEPS // 100]), 100)

    for arms in 2, 32:
        means = rng.uniform(0.2, 0.8, arms).tolist()
        problem = bandit(np.array([means]))
        peers = {
            "causalrl": lambda means=means: causalrl(NaiveThompsonSampling(len(means), 0), means, coins),
            "MABWiser": slow_peer(LearningPolicy.ThompsonSampling(), means),
        }
        yield Job(f"own loop, thompson, {arms} arms, {STEPS:,} steps", loop("thompson", problem, means), peers)
    peers = {
        "causalrl": lambda: causalrl(OnlineOnlyUCB(1, len(means), 0), means, coins),
        "MABWiser": slow_peer(LearningPolicy.UCB1(), means),
    }
    yield Job(f"own loop, ucb, 32 arms, {STEPS:,} steps", loop("ucb", problem, means), peers)
    yield Job(
        f"own loop, thompson with intent, {STEPS:,} steps",
        loop({"name": "thompson", "intent": True}, woulda.Problem.load("greedy-casino"), [0.15, 0.45]),
        {"causalrl": lambda: causalrl(CausalThompsonSampling(2, 2, 0), [0.15, 0.45], coins)},
    )
    lines = woulda.Problem.load("contextual")
    contexts = rng.normal(size=(1000, lines.observations.width))
    yield Job(
        "own loop, linucb, 4 arms, 1,000 steps",
        lambda: our_lines(woulda.make_agent("linucb", lines), contexts),
        {"MABWiser": partial(mabwiser_lines, len(lines.arms), contexts)},
    )
    lake = gymnasium.make("FrozenLake-v1")
    yield Job(
        f"own loop, q-learning, FrozenLake, {STEPS:,} steps",
        lambda: our_episodes(woulda.make_agent("q-learning", "FrozenLake-v1", STEPS), lake, STEPS),
        {"NumPy": lambda: numpy_q_learning(lake, STEPS)},
        why=UNCHECKED,
    )
    pole, options = gymnasium.make("CartPole-v1"), {"n_steps": 512}
    for name in "ppo", "fast-ppo":
        yield Job(
            f"own loop, {name}, CartPole, {PPO_STEPS:,} steps",
            lambda name=name: our_episodes(
                woulda.make_agent({"name": name, **options}, "CartPole-v1", PPO_STEPS), pole, PPO_STEPS
            ),
            {"Stable-Baselines3": lambda: PPO("MlpPolicy", pole, device="cpu", **options).learn(PPO_STEPS)},
            repeats=1,
            why=SAME_LIBRARY,
        )
