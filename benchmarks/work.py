"""Kinds of work that several topics time."""

import woulda


def experiment(problem, agent, runs, steps=1000, seed=0, **options):
    """One agent through `woulda.run`, metrics included."""
    return lambda: woulda.run(problem, [agent], runs, steps, seed, progress=False, **options)


def single(env, actions, seed=0):
    """These actions in one environment, which is reset whenever an episode ends."""

    def work():
        env.reset(seed=seed)
        for action in actions:
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()

    return work


def batched(envs, actions, **resetting):
    """A row of actions at each step of a vector environment. Stable-Baselines3's takes no keywords in `reset`."""

    def work():
        envs.reset(**resetting)
        for row in actions:
            envs.step(row)

    return work
