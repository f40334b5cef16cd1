"""A small case for every form of every built-in agent, and a user's agents that can be saved."""

from functools import cache

import numpy as np

import woulda
from woulda.agents.registry import built_in

LOGS = {"observational": 30, "experimental": 30}
_NETWORK = {"policy_kwargs": {"net_arch": [4]}}
_PPO = {**_NETWORK, "n_envs": 2, "n_steps": 4, "batch_size": 8, "n_epochs": 1}
_REPLAYED = {**_NETWORK, "learning_starts": 10, "batch_size": 4, "train_freq": 8}
_SEARCH = {"episodes": 2, "draws": 1}
_BASE = {"rewards": [0, 1], "mapped": [0, 1], "chances": [[0.5, 0.5]] * 2, "images": ["do(X=0)", "do(X=1)"], "error": 0}
_FORMS = {
    "a2c": [("medical", {**_NETWORK, "n_envs": 2})],
    "auto": [
        (name, {})
        for name in ("pomis-2", "parallel", "medical", "treatment-regime", "linear-soft", "contextual", "unknown graph")
    ],
    "bo": [("cbo-toy", {"trials": 4})],
    "c-thompson": [("email", {})],
    "c-ucb": [("email", {})],
    "causal-cloning": [("contextual", {"updates": 2, "hidden": [4]})],
    "causal-dqn": [("medical", {"updates": 2, "hidden": [4]})],
    "causal-ucbvi": [("medical", {})],
    "cbo": [("cbo-toy", {"trials": 4})],
    "cf-gps": [
        ("medical", _SEARCH),
        ("medical", {**_SEARCH, "model": True, "policy": "network", "weights": "mean", "hidden": 4}),
        ("medical", {**_SEARCH, "model": True, "weights": "advantage", "updates": 2, "hidden": 4}),
    ],
    "cloning": [("medical", {}), ("crosswind", {"sample": False, "updates": 2, "hidden": [4]})],
    "counterfactual-regret": [("relapse-regime", {"model": model}) for model in (False, True, "learned")],
    "dovi": [("robot-walk", {})],
    "dqn": [("medical", _REPLAYED)],
    "fast-ppo": [("medical", _PPO), ("crosswind", _PPO)],
    "fixed": [("greedy-casino", {"policy": "always:1"})],
    "gps-like": [("medical", {**_SEARCH, "model": True})],
    "hac-ucb": [("pomis-2", {})],
    "importance-bandit": [("parallel", {})],
    "instrumented-cloning": [("crosswind", {})],
    "invariant": [("flipping-cue", {})],
    "linear-thompson": [("contextual", {})],
    "linsem-thompson": [("linear-soft", {})],
    "linsem-ucb": [("linear-soft", {})],
    "linucb": [("contextual", {})],
    "maskable-ppo": [("medical", _PPO)],
    "mb-ps": [("medical", {**_SEARCH, "model": True})],
    "naive-planning": [("medical", {})],
    "offline-dqn": [("windy-cartpole", {"updates": 2, "hidden": [4]})],
    "ofu-dtr": [("relapse-regime", {})],
    "parallel-bandit": [("parallel", {})],
    "posterior-sampling": [("medical", {})],
    "ppo": [("medical", _PPO)],
    "ps-dtr": [("relapse-regime", {})],
    "q-learning": [("medical", {}), ("relapse-regime", {})],
    "sac": [("crosswind", _REPLAYED)],
    "transfer": [
        ("greedy-casino", {"base": _BASE, "base_steps": 80, "way": way}) for way in ("imitation", "expectation")
    ],
    "uc-dtr": [("treatment-regime", {})],
    "ucbvi": [("medical", {})],
}
CASES = {
    f"{name} {problem} {number}": (problem, {"name": name, **options})
    for name in built_in()
    for number, (problem, options) in enumerate(_FORMS.get(name, [("greedy-casino", {})]))
}


@cache
def problem_named(name):
    return woulda.Problem.load("pomis-2", graph="unknown") if name == "unknown graph" else woulda.Problem.load(name)


def logs_for(agent):
    if agent["name"] == "invariant":
        return {"sources": [{"problem": {"flip": flip}, "differs": ["S"], "experimental": 200} for flip in (0.1, 0.4)]}
    return LOGS if built_in()[agent["name"]].access.get("logs") else None


class Averages:
    """Its state_dict leaves out `played`, on which its play depends."""

    def __init__(self, briefing, rng):
        self.rng = rng
        self.totals = np.zeros(len(briefing.arms))
        self.plays = np.ones(len(briefing.arms))
        self.played = 0

    def act(self, obs, intent):
        self.played += 1
        explores = self.rng.random() < 0.3 or self.played % 7 == 0
        return int(self.rng.integers(len(self.plays))) if explores else self.recommend(obs, intent)

    def update(self, step):
        self.totals[step.action] += step.reward
        self.plays[step.action] += 1

    def recommend(self, obs, intent):
        return int((self.totals / self.plays).argmax())

    def state_dict(self):
        return {"totals": self.totals, "plays": self.plays, "rng": self.rng.bit_generator.state}

    def load_state_dict(self, state):
        self.totals, self.plays, self.rng.bit_generator.state = state["totals"], state["plays"], state["rng"]


class TorchAgent:
    """It draws from torch's global generator."""

    def __init__(self, briefing, rng):
        import torch

        self.network = torch.nn.Linear(briefing.observations.width, len(briefing.arms))
        self.optimiser = torch.optim.Adam(self.network.parameters(), 0.01)

    def act(self, obs, intent):
        import torch

        return int((self._values(obs) + torch.randn(self.network.out_features)).argmax())

    def update(self, step):
        self.optimiser.zero_grad()
        (self._values(step.obs)[step.action] - step.reward).square().backward()
        self.optimiser.step()

    def recommend(self, obs, intent):
        return int(self._values(obs).argmax())

    def state_dict(self):
        return {"network": self.network.state_dict(), "optimiser": self.optimiser.state_dict()}

    def load_state_dict(self, state):
        self.network.load_state_dict(state["network"])
        self.optimiser.load_state_dict(state["optimiser"])

    def _values(self, obs):
        return self.network(self.network.weight.new_tensor(obs))
