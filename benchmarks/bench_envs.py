"""Environment steps with random actions, resets included, through Gymnasium and Stable-Baselines3."""

import gymnasium
import gymnax
import jax
import numpy as np
from causalrl import DTREnv, MABUCEnv
from harness import Job, scaled
from stable_baselines3.common.vec_env import DummyVecEnv

import woulda


def single(env, actions):
    def work():
        env.reset(seed=0)
        for action in actions:
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()

    return work


def batched(envs, actions):
    def work():
        envs.reset()
        for row in actions:
            envs.step(row)

    return work


def gymnax_bandit(actions):
    """Its fastest form: the whole loop is compiled, and returns the rewards alone."""
    env, parameters = gymnax.make("BernoulliBandit-misc")

    def run(key, own):
        def step(carry, action):
            key, draw = jax.random.split(carry[0])
            _, state, reward, *_ = env.step(draw, carry[1], action, parameters)
            return (key, state), reward

        return jax.lax.scan(step, (key, env.reset(key, parameters)[1]), own)[1]

    compiled, keys = jax.jit(jax.vmap(run)), jax.random.split(jax.random.key(0), actions.shape[1])
    columns = jax.numpy.asarray(actions.T)
    return lambda: compiled(keys, columns).block_until_ready()


def jobs(seed):
    rng = np.random.default_rng(seed)
    actions = rng.integers(2, size=20_000).tolist()
    casino = gymnasium.make("woulda/GreedyCasino-v0", intent=True)
    yield Job(
        "gymnasium.make, casino, 20,000 steps", single(casino, actions), {"causalrl": single(MABUCEnv(), actions)}
    )
    peer = {
        "causalrl": scaled(single(gymnasium.make("causalrl:causalrl/StructuralCausalBandit-v0"), actions[:1000]), 20)
    }
    yield Job(
        "gymnasium.make, structural bandit, 20,000 steps", single(gymnasium.make("woulda/Pomis3-v0"), actions), peer
    )
    peer = {"Gymnasium's CartPole": single(gymnasium.make("CartPole-v1"), actions[:2000])}
    yield Job(
        "gymnasium.make, windy cart-pole, 2,000 steps",
        single(gymnasium.make("woulda/WindyCartpole-v0"), actions[:2000]),
        peer,
    )

    rows = rng.integers(2, size=(1000, 1024))
    casinos = gymnasium.make_vec("woulda/GreedyCasino-v0", 1024, intent=True)
    yield Job("make_vec, casino, 1,024 x 1,000 steps", batched(casinos, rows), {"gymnax": gymnax_bandit(rows)}, 3)
    poles = batched(gymnasium.make_vec("woulda/WindyCartpole-v0", 1024), rows[:200])
    peer = {"Gymnasium's vector CartPole": batched(gymnasium.make_vec("CartPole-v1", 1024), rows[:200])}
    yield Job("make_vec, windy cart-pole, 1,024 x 200 steps", poles, peer)
    peer = {"DummyVecEnv of causalrl": batched(DummyVecEnv([DTREnv] * 64), rows[:, :64])}
    yield Job(
        "sb3_env, treatment regime, 64 x 1,000 steps",
        batched(woulda.sb3_env("treatment-regime", 64), rows[:, :64]),
        peer,
        10,
    )
