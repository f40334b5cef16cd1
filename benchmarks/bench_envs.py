"""Environment steps with random actions, resets included, through Gymnasium and Stable-Baselines3."""

import gymnasium
import gymnax
import jax
import numpy as np
from causalrl import DTREnv, MABUCEnv
from harness import Growth, Job, scaled
from stable_baselines3.common.vec_env import DummyVecEnv
from work import batched, single

import woulda
from woulda import SCM, Problem

ONE_STEP = "The one call of the kernel takes 1 microsecond, and the rest is Python: the action, the arrays and `info`."
POLES = (
    "Half of a step is the kernel, a fifth of which draws the wind that the peer lacks. The rest is Gymnasium's "
    "`info`, above all the `final_obs` objects, which the peer does not give."
)
PENDULUM = SCM(  # Gymnasium's, with its constants worked out
    initial={"angle": "uniform(-3.14159, 3.14159)", "speed": "uniform(-1, 1)"},
    equations={
        "x": "cos(prev(angle))",
        "y": "sin(prev(angle))",
        "torque": "uniform(-2, 2)",
        "speed": "clip(prev(speed) + 0.05 * (15 * y + 3 * torque), -8, 8)",
        "angle": "prev(angle) + 0.05 * speed",
        "gain": "-((prev(angle) + 3.14159) % 6.28318 - 3.14159) ** 2 - 0.1 * prev(speed) ** 2 - 0.001 * torque ** 2",
    },
)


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
        why=ONE_STEP,
    )

    roles = {"action": "torque", "bounds": {"torque": [-2, 2]}, "reward": "gain", "observe": ["x", "y", "prev(speed)"]}
    torques = list(rng.uniform(-2, 2, (2000, 1)).astype(np.float32))
    yield Job(
        "gymnasium.make, a pendulum with continuous actions, 2,000 steps",
        single(gymnasium.make("woulda/Model-v0", path=Problem(PENDULUM, time_limit=200, **roles)), torques),
        {"Gymnasium's Pendulum": single(gymnasium.make("Pendulum-v1"), torques)},
        why=ONE_STEP,
    )
    yield Job(
        "gymnasium.make, po-sokoban, 2,000 steps",
        single(gymnasium.make("woulda/PoSokoban-v0"), rng.integers(4, size=2000).tolist()),
    )

    moves = rng.integers(7, size=5000).tolist()
    lava = "minigrid:MiniGrid-LavaGapS7-v0"
    gusty = woulda.confound(
        gymnasium.make(lava),
        {"gust": "bernoulli(0.4)"},
        action=lambda action, gust: 0 if gust else action,
        demonstrator=lambda gust: 6 if gust else 2,
        hide="direction",
    )
    shipped = gymnasium.make("woulda/WindyMiniGrid-v0")
    for name, env in (("confound on MiniGrid", gusty), ("windy MiniGrid, with its planning demonstrator", shipped)):
        peer = {"MiniGrid alone": single(gymnasium.make(lava), moves)}
        yield Job(f"{name}, 5,000 steps", single(env, moves), peer, target=1 / 1.2, repeats=7)

    rows = rng.integers(2, size=(1000, 1024))
    casinos = gymnasium.make_vec("woulda/GreedyCasino-v0", 1024, intent=True)
    why = "A fifth is the kernel. The rest is Python around it: checking actions, and copying the arrays returned."
    peer = {"gymnax": gymnax_bandit(rows)}
    yield Job("make_vec, casino, 1,024 x 1,000 steps", batched(casinos, rows), peer, 3, why=why)
    for copies, why in ((1, ""), (1024, POLES)):
        ours, peer = (
            batched(gymnasium.make_vec(name, copies), rows[:200, :copies])
            for name in ("woulda/WindyCartpole-v0", "CartPole-v1")
        )
        name = f"make_vec, windy cart-pole, {copies:,} x 200 steps"
        yield Job(name, ours, {"Gymnasium's vector CartPole": peer}, repeats=5, why=why)
    peer = {"DummyVecEnv of causalrl": batched(DummyVecEnv([DTREnv] * 64), rows[:, :64])}
    yield Job(
        "sb3_env, treatment regime, 64 x 1,000 steps",
        batched(woulda.sb3_env("treatment-regime", 64), rows[:, :64]),
        peer,
        10,
    )
    yield Job("Problem.load, greedy casino", lambda: Problem.load("greedy-casino"))

    def copies(factor):
        actions = rng.integers(2, size=(100, 1024 * factor))
        return batched(gymnasium.make_vec("woulda/WindyCartpole-v0", 1024 * factor), actions)

    def played(build):
        return lambda factor: lambda: single(gymnasium.make("woulda/Model-v0", path=build(factor)), [0, 1] * 50)()

    def arms(factor):
        scm = SCM(values={"X": list(range(1000 * factor))}, equations={"X": "0", "Y": "bernoulli(1 / (1 + X))"})
        return Problem(scm, action="X", reward="Y")

    def horizon(factor):
        equations = {"X": "bernoulli(0.5)", "S": "prev(S) + X", "Y": "S - 0.1 * t"}
        return Problem(SCM(initial={"S": "0"}, equations=equations), action="X", reward="Y", horizon=300 * factor)

    yield Growth("make_vec, windy cart-pole, 10,240 copies", copies)
    yield Growth("build and play 10,000 arms", played(arms))
    yield Growth("build and play a horizon of 3,000", played(horizon))
