"""What the studies of policy search share: tuned baselines, and a test on common episodes."""

import math
from typing import Any, NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.statistics import stderr
from woulda.agents.base import FirstEpisodes, interact
from woulda.agents.registry import AgentSpec
from woulda.envs.problem import Problem
from woulda.envs.simulator import Options
from woulda.envs.task import episode_limit
from woulda.experiments.play import Setting
from woulda.experiments.play.match import Match

_TEST_EPISODES = 1024
_CLEAR = 2.5  # standard errors of a difference, within which it is a tie

# n_envs, n_steps, batch_size, gae_lambda and activation_fn: the best of four or more settings, on other seeds.
_TUNED = {
    "windy-cartpole": (16, 64, 256, 0.9, "Tanh"),
    "crosswind": (8, 32, 256, 0.9, "Tanh"),
    "random-control": (4, 32, 128, 0.8, "ReLU"),
}


def tuned_ppo_for(problem: Problem) -> dict[str, Any]:
    """PPO, as it did best on that problem, or else on `crosswind`."""
    copies, steps, batch, gae_lambda, activation = _TUNED.get(problem.name, _TUNED["crosswind"])
    return {
        "name": "fast-ppo",
        "learning_rate": lambda left: 0.003 * left,
        "n_envs": copies,
        "n_steps": steps,
        "batch_size": batch,
        "gae_lambda": gae_lambda,
        "policy_kwargs": {"activation_fn": activation, "log_std_init": -0.5},
    }


class Trained(NamedTuple):
    """Each run's return once it is trained, and the mean of their steps in a model."""

    returns: Array
    real_steps: int
    model_steps: int

    @classmethod
    def of(
        cls, problem: Problem, agent: Any, runs: int, steps: int, seed: int, model: Problem | None = None
    ) -> "Trained":
        """Train an agent, and test it on episodes that are the same for every agent, so that small leads show."""
        match = Match(Setting(problem, AgentSpec.parse(agent), steps, seed, model=model), range(runs))
        match.finish()
        player = match.player
        copies = player.agent.copies
        shape = math.ceil(_TEST_EPISODES / copies), runs, copies
        question, run, copy = np.indices(shape).reshape(3, -1)
        episode = question * copies + copy
        test = FirstEpisodes(problem.simulate(run, seed, Options("test", episode)), 1, episode_limit(problem))

        def recommend(obs: Array, intent: Array | None, t: Array) -> Array:
            answers = player.recommend(obs.reshape(shape[0], -1, *obs.shape[1:]), None, t.reshape(shape[0], -1))
            return answers.reshape(len(t), *answers.shape[2:])

        interact(test, recommend)
        returns = np.bincount(run, test.returns * (episode < _TEST_EPISODES)) / _TEST_EPISODES
        simulated = player.agent.model_steps
        return cls(returns, steps, 0 if simulated is None else round(float(np.mean(simulated))))

    def row(self, rival: "Trained | None" = None) -> dict[str, object]:
        """Its figures, and its lead over a rival in the same runs."""
        own = {"return": self.returns.mean(), "stderr": stderr(self.returns)}
        steps = {"real_steps": self.real_steps, "model_steps": self.model_steps}
        if rival is None:
            return own | steps
        leads = self.returns - rival.returns
        lead, error = leads.mean(), stderr(leads)
        verdict = "tie" if not abs(lead) > _CLEAR * error else "ahead" if lead > 0 else "behind"
        return own | steps | {"lead": lead, "lead_stderr": error, "verdict": verdict}
