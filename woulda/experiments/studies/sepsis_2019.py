"""Off-policy estimates that are all too hopeful, and the patients to review (Oberst and Sontag, 2019)

Each data set logs a physician who sees everything. An MDP is counted from what the log shows, a policy is planned in
it, and that policy is valued on the same data. The counterfactuals take the counted MDP to be a Gumbel-max model, so
they are as wrong as it is. Their use is `patients`: those of the first data set whose death the policy is said to
avert or to cause.

The authors' notebooks count an ending as a move to the living state that looks the same without glucose, and add one
death or discharge for each distinct final state. The rows "as published" do so too.
"""

from dataclasses import dataclass

import numpy as np
import polars as pl

from woulda._base import style
from woulda._base.arrays import Array
from woulda.envs.episodes import Episodes
from woulda.envs.problem import Problem
from woulda.envs.replay.history import History
from woulda.envs.rollout import rollout
from woulda.envs.simulator import Options
from woulda.envs.truth import dynamic
from woulda.experiments.studies import Findings
from woulda.offline.replay import Replay, replay
from woulda.scm_core.model import SCM

DRAWS = 5  # counterfactuals of each episode
REPLAYED = 10  # data sets that get them
PUBLISHED = {  # the mean and the 95% range over 100 data sets, from the authors' notebooks
    "diabetes and glucose": {
        "observed": (0.310, 0.269, 0.351),
        "weighted importance sampling": (0.607, -0.422, 0.990),
        "the same, on held-out episodes": (0.315, -0.924, 0.988),
        "model-based": (0.813, 0.570, 0.963),
        "true": (-0.274, -0.585, 0.055),
    },
    "nothing": {
        "observed": (0.310, 0.269, 0.351),
        "weighted importance sampling": (0.580, -0.234, 0.924),
        "the same, on held-out episodes": (-0.037, -0.938, 0.799),
        "model-based": (0.578, 0.374, 0.727),
        "true": (-0.193, -0.405, 0.000),
    },
}
PUBLISHED["diabetes and glucose, as published"] = PUBLISHED["diabetes and glucose"]
_OUTCOMES = np.array(["died", "still in care", "discharged"])


def study(runs: int = 100, steps: int = 1000, seed: int = 0) -> Findings:
    """`runs` data sets, each of `steps` episodes."""
    rows = []
    replays: list[Replay] = []
    for hidden in PUBLISHED:
        problem = Problem.load("sepsis", hide=[] if hidden == "nothing" else ["diabetes", "glucose"])
        for run in range(runs):
            logged, held_out = (
                rollout(problem, "natural", range(steps), seed, Options(episode=2 * run + k, record=("glucose",)))
                for k in (0, 1)
            )
            counted = _Counted.of(problem, logged, as_published="published" in hidden)
            values = {
                "observed": logged.returns(1).mean(),
                "weighted importance sampling": counted.weighted(logged),
                "the same, on held-out episodes": counted.weighted(held_out),
                "model-based": counted.value(),
            }
            if hidden == "diabetes and glucose" and run < REPLAYED:
                found = counted.replayed(logged, seed + run)
                replays.append(found)
                values["counterfactual"] = found.value
            values["true"] = problem.value(counted.policy)
            rows += [{"hidden": hidden, "estimate": name, "value": value} for name, value in values.items()]
    estimates = pl.DataFrame(rows).fill_nan(None)
    patients = _patients(replays[0])
    changes = patients.group_by("outcome", "predicted").len("patients").sort("outcome", "predicted")
    patients = patients.filter((pl.col("outcome") == "died") | (pl.col("predicted") == "died"))
    return {"summary": _summary(estimates), "changes": changes, "patients": patients, "estimates": _figure(estimates)}


@dataclass(frozen=True)
class _Counted:
    """An MDP over the observations that were logged, then death and discharge. An untried action leads to death."""

    problem: Problem
    state: Array  # of each observation
    start: Array
    transitions: Array
    policy: Array  # `[obs]`

    @classmethod
    def of(cls, problem: Problem, logged: Episodes, as_published: bool) -> "_Counted":
        steps = logged.steps
        seen = np.union1d(steps.obs, steps.next_obs[(steps.reward == 0) | as_published])
        state = np.zeros(problem.observations.count, int)
        state[seen] = np.arange(len(seen))
        counts = np.zeros((len(seen) + 2, len(problem.arms), len(seen) + 2))
        arrivals = _arrivals(state, logged)
        alike = state[steps.next_obs]
        np.add.at(counts, (state[steps.obs], steps.action, alike if as_published else arrivals), 1)
        if as_published:
            finals = np.unique(np.stack([alike, arrivals, logged.recorded["glucose"]])[:, steps.reward != 0], axis=1)
            np.add.at(counts.swapaxes(1, 2), (finals[0], finals[1]), 1)
        tried = counts.sum(axis=2)
        counts[..., -2] += tried == 0
        transitions = counts / np.maximum(tried, 1)[..., None]
        policy = np.zeros(len(state), int)
        policy[seen] = dynamic.solve(_mdp(transitions, 0.99)).round(9).argmax(axis=1)
        start = np.bincount(state[steps.obs[steps.t == 0]], minlength=len(counts))
        return cls(problem, state, start / start.sum(), transitions, policy)

    @property
    def actions(self) -> Array:
        """The policy, by state."""
        actions = np.zeros(len(self.start), int)
        np.maximum.at(actions, self.state, self.policy)
        return actions

    def weighted(self, episodes: Episodes) -> float:
        """Weighted importance sampling, with the physician's probabilities counted from the same episodes."""
        obs = episodes.steps.obs
        agrees = self.policy[obs] == episodes.steps.action
        ratios = agrees * np.bincount(obs)[obs] / np.maximum(np.bincount(obs, agrees)[obs], 1)
        weights = np.multiply.reduceat(ratios, np.flatnonzero(episodes.steps.t == 0))
        return float(weights @ episodes.returns(1) / weights.sum()) if weights.any() else np.nan

    def value(self) -> float:
        values = dynamic.follow(_mdp(self.transitions, 1), self.problem.horizon or 0, self.actions[None, :-2, None])
        return float(self.start[:-2] @ values[:, 0])

    def replayed(self, logged: Episodes, seed: int) -> Replay:
        states, arms, _ = self.transitions.shape
        scm = SCM(
            name="counted sepsis",
            constants={"first": self.start, "moves": self.transitions, "paid": [0] * (states - 2) + [-1, 1]},
            values={"treatment": list(range(arms))},
            initial={"S": "categorical(first)"},
            equations={"treatment": "0", "S": "gumbel_max(moves[prev(S)][treatment])", "outcome": "paid[S]"},
        )
        horizon = self.problem.horizon
        model = Problem(
            scm, action="treatment", reward="outcome", observe="prev(S)", terminal="outcome", horizon=horizon
        )
        steps = logged.steps._replace(obs=self.state[logged.steps.obs], next_obs=_arrivals(self.state, logged))
        return replay(model, History.of(model, Episodes.of(steps)), self.actions, draws=DRAWS, seed=seed)


def _arrivals(state: Array, logged: Episodes) -> Array:
    steps = logged.steps
    return np.asarray(np.where(steps.reward == 0, state[steps.next_obs], state.max() + 1 + (steps.reward > 0)))


def _mdp(transitions: Array, discount: float) -> dynamic.MDP:
    return dynamic.MDP.of(transitions[:-2, :, -1] - transitions[:-2, :, -2], transitions[:-2, :, :-2], discount)


def _patients(found: Replay) -> pl.DataFrame:
    """Those whose likeliest counterfactual outcome is not the one that they had."""
    shares = (found.returns[..., None] == [-1, 0, 1]).mean(axis=1)
    outcome = _OUTCOMES[found.factual.astype(int) + 1]
    predicted = _OUTCOMES[shares.argmax(axis=1)]
    columns = {"episode": found.history.names, "outcome": outcome, "predicted": predicted, "share": shares.max(axis=1)}
    return (
        pl.DataFrame(columns)
        .filter(outcome != predicted)
        .sort("outcome", "share", descending=[False, True], maintain_order=True)
    )


def _summary(estimates: pl.DataFrame) -> pl.DataFrame:
    value = pl.col("value")
    names = ["hidden", "estimate", "published", "published_low", "published_high"]
    published = [(hidden, name, *row) for hidden, rows in PUBLISHED.items() for name, row in rows.items()]
    ours = {"mean": value.mean(), "low": value.quantile(0.025, "linear"), "high": value.quantile(0.975, "linear")}
    table = estimates.group_by("hidden", "estimate", maintain_order=True).agg(**ours)
    return table.join(pl.DataFrame(published, names, orient="row"), names[:2], "left", maintain_order="left")


def _figure(estimates: pl.DataFrame) -> style.Figure:
    figure, panels = style.panels(len(PUBLISHED), size=(4.8, 2.6))
    for axes, table in zip(panels, estimates.partition_by("hidden"), strict=True):
        parts = table.partition_by("estimate")[::-1]
        labels = [part["estimate"][0] for part in parts]
        values = [part["value"].drop_nulls() for part in parts]
        axes.boxplot(values, orientation="horizontal", tick_labels=labels, whis=(2.5, 97.5), showfliers=False)
        axes.set(title=f"hidden: {table['hidden'][0]}", xlabel="value over data sets", xlim=(-1.05, 1.05))
    return figure
