"""Behavioural cloning, on all that the agent sees or on the inputs that the graph chooses."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from woulda._base.arrays import Array
from woulda._base.limits import MAX_OBJECTS
from woulda.agents.base import allowed_arms
from woulda.agents.checked import CheckedAgent
from woulda.agents.counterfactual.regret import matched
from woulda.agents.imitation.criterion import causal_inputs, views_of
from woulda.agents.imitation.inputs import CloneInputs, entries_of
from woulda.agents.imitation.tables import CloneRule, CloneTable, Demonstrations
from woulda.agents.networks.options import Device
from woulda.agents.protocol import BatchRng, require
from woulda.agents.registry import agent
from woulda.envs.arms import joint_actions, own_actions
from woulda.envs.briefing import Briefing
from woulda.envs.episodes import Episodes
from woulda.envs.observations import STEP, InformationSets, rows_by_stage
from woulda.envs.step import Step
from woulda.envs.task import TEST_EPISODE_STEPS
from woulda.errors import WouldaError, import_extra, listing, suggest
from woulda.scm_core.language.evaluator import cut_points

Kind = Literal["table", "network"] | None
Layers = tuple[Annotated[int, Field(ge=1, le=4096)], ...]
Updates = Annotated[int, Field(ge=1, le=10**7)]
Rate = Annotated[float, Field(gt=0, le=1)]

imitator = partial(agent, batch=64, tabular=False, logs=True, waits=True, reads_rewards=False)


class Imitator(CheckedAgent):
    """An agent that has learned all that it will from logs, and plays what it recommends."""

    answers_at_once = True

    def act_checked(self, obs: Array, intent: Array | None, t: Array, mask: Array | None = None) -> Array:
        return np.asarray(self.recommend_each(obs[None], None, t[None], None if mask is None else mask[None])[0])

    def update_checked(self, step: Step) -> None:
        """Nothing is learned."""

    def recommend_checked(self, obs: Array, intent: Array | None, t: Array, mask: Array | None = None) -> Array:
        return self.recommend_each(obs, intent, t, mask)


def demonstrations(briefing: Briefing) -> Episodes:
    """The logged steps that took the natural action, of which every run must have some."""
    require(
        not briefing.arms.optional, "an expert who chooses an action, but these arms are interventions. Use 'natural'"
    )
    require(not briefing.intent, "to be blind, since its intent is the expert's own action. Use 'natural'")
    logged = briefing.logs.observational if briefing.logs else None
    if logged is None or not logged.rows:
        raise WouldaError("It needs the expert's natural actions. Grant some, as in logs = { observational = 1000 }.")
    return logged


class Clone(Imitator):
    """For each decision, a rule that reads its `inputs`. It draws from that rule if it is to `sample`."""

    def __init__(
        self,
        briefing: Briefing,
        rng: BatchRng,
        inputs: Sequence[Sequence[str]],
        sample: bool,
        policy: Kind,
        network: Callable[[CloneInputs, Demonstrations, int], CloneRule],
    ) -> None:
        super().__init__(briefing)
        self.rng = rng
        self.inputs = [tuple(names) for names in inputs]
        self.remembers = sample
        self._runs = np.arange(briefing.runs)[:, None]
        logged = demonstrations(briefing)
        steps = briefing.horizon or briefing.time_limit or TEST_EPISODE_STEPS
        self._reads = [CloneInputs(view, names, steps) for view, names in zip(views_of(briefing), inputs, strict=True)]
        self._arms = briefing.arms.stages or (briefing.arms,)
        self._rules: list[CloneRule] = []
        for stage, (reads, arms) in enumerate(zip(self._reads, self._arms, strict=True)):
            rows = np.flatnonzero((logged.steps.t % len(inputs) == stage) & (logged.weight > 0))
            action = logged.steps.action[rows]
            own = Demonstrations(
                obs=self._own(stage, logged.steps.obs[rows]),
                t=logged.steps.t[rows],
                action=own_actions(briefing.arms, stage, action) if briefing.arms.stages else action,
                weight=logged.weight[rows],
                run=logged.run[rows],
            )
            require(np.bincount(own.run, minlength=briefing.runs).all(), "a logged action of each decision. Log more")
            require(reads.cells or policy != "table", "a few finite inputs for a table. Remove the option `policy`")
            kind = CloneTable if reads.cells and policy != "network" else network
            self._rules.append(kind(reads, own, len(arms)))

    @property
    def reads_t(self) -> bool:
        return any(reads.steps > 1 for reads in self._reads)

    def recommend_each(self, obs: Array, intent: Array | None, t: Array, mask: Array | None = None) -> Array:
        arms = self.briefing.arms
        entries = 0 if arms.bounds is None else arms.bounds.shape[1]
        uniform = self.rng.uniform(len(t), 1 + entries) if self.remembers else None
        obs, t = obs.swapaxes(0, 1), t.T
        if mask is None and self._cut_points is not None:
            cuts = self._cut_points[self._runs, np.minimum(t, self._reads[0].steps - 1), obs]
            return _drawn(cuts, uniform).T
        allowed = allowed_arms(self.briefing, obs, None if mask is None else mask.swapaxes(0, 1))
        answers = np.empty((*t.shape, entries) if entries else t.shape, float if entries else np.int32)
        for stage, here, coded in self._by_decision(obs, t):
            own = self._arms[stage]
            if own.bounds is None:
                chosen = _drawn(cut_points(self._probabilities(stage, coded, allowed)), uniform)
            else:
                chosen = np.clip(self._rules[stage].amounts(coded, uniform), *own.bounds)
            answers[here] = joint_actions(arms, stage, chosen[here]) if arms.stages else chosen[here]
        return answers.swapaxes(0, 1)

    def policy_tables(self) -> Array | None:
        return self._tables

    def stand_in(self) -> "Clone":
        other = copy.copy(self)
        other.rng = copy.deepcopy(self.rng)
        return other

    @cached_property
    def _cut_points(self) -> Array | None:
        return None if self._tables is None else cut_points(self._tables)

    @cached_property
    def _tables(self) -> Array | None:
        briefing = self.briefing
        shape = self._reads[0].steps, briefing.observations.count, len(briefing.arms)
        if not 0 < np.prod(shape) <= MAX_OBJECTS or (briefing.masked and briefing.allowed is None):
            return None
        t, obs = (np.tile(each.ravel(), (briefing.runs, 1)) for each in np.indices(shape[:2]))
        allowed = allowed_arms(briefing, obs, None)
        tables = np.zeros((*t.shape, shape[2]))
        for stage, here, coded in self._by_decision(obs, t):
            tables[here, : len(self._arms[stage])] = self._probabilities(stage, coded, allowed)[here]
        return tables.reshape(briefing.runs, *shape)

    def _by_decision(self, obs: Array, t: Array) -> list[tuple[int, Array, Array]]:
        """Each decision that some questions `[run, question]` are for, which those are, and its rule's inputs."""
        observations = self.briefing.observations
        turn = observations.stage_of(obs) if isinstance(observations, InformationSets) else np.zeros(t.shape, int)
        found = []
        for stage, _ in rows_by_stage(turn):
            here = turn == stage
            own = self._rules[stage].code(self._own(stage, obs[here]), t[here])
            coded = np.zeros((*t.shape, *own.shape[1:]), own.dtype)
            coded[here] = own
            found.append((stage, here, coded))
        return found

    def _own(self, stage: int, obs: Array) -> Array:
        observations = self.briefing.observations
        return observations.own(stage, obs) if isinstance(observations, InformationSets) else obs

    def _probabilities(self, stage: int, coded: Array, allowed: Array | None) -> Array:
        found = self._rules[stage].probabilities(coded)
        if allowed is not None:
            own = allowed[..., : found.shape[2]]
            found = matched(found, own | ~own.any(axis=2, keepdims=True))  # Another decision's question may allow none.
        return found if self.remembers else 1.0 * (np.arange(found.shape[2]) == found.argmax(axis=2)[..., None])


def _drawn(cuts: Array, uniform: Array | None) -> Array:
    """Finite actions `[run, question]`. A clone that does not sample has put all probability on one."""
    return np.asarray(((0.5 if uniform is None else uniform[..., :1]) >= cuts).sum(axis=2, dtype=np.int32))


class CausalClone(Clone):
    """A clone that says which inputs it chose."""

    def conclude(self) -> Mapping[str, Array]:
        decisions = (each.variables[0] for each in self.briefing.decisions)
        reads = [f"{name} reads {listing(own) or 'nothing'}" for name, own in zip(decisions, self.inputs, strict=True)]
        return {f"{'; '.join(reads)}.": np.ones(self.briefing.runs, bool)}


def _network(
    rng: BatchRng,
    hidden: Layers,
    updates: int,
    rate: float,
    device: str,
    inputs: CloneInputs,
    logged: Demonstrations,
    arms: int,
) -> CloneRule:
    import_extra("torch", "deep", "A clone of inputs that are not a few finite variables")
    from woulda.agents.imitation._network import CloneNetwork

    return CloneNetwork(inputs, logged, arms, rng, hidden, updates, rate, device)


@imitator("cloning", masks=True, structured=True)
def cloning(
    briefing: Briefing,
    rng: BatchRng,
    inputs: tuple[str, ...] | None = None,
    sample: bool = True,
    policy: Kind = None,
    hidden: Layers = (64, 64),
    updates: Updates = 1000,
    rate: Rate = 0.01,
    device: Device = "cpu",
) -> Clone:
    """Behavioural cloning: draw each action as the logged expert did, given all that is seen (Pomerleau, 1989).

    `inputs` lists what to read instead. With `sample = false` it takes the most likely action, or the mean amount.
    `policy` is a "table", which is the default for finite inputs, or a "network", which needs the deep extra. That has
    `hidden` layers, and takes so many `updates` from the step size `rate` down, on a `device`. It reads no reward.
    """
    views = views_of(briefing)
    clock = [STEP] if len(views) == 1 and briefing.horizon != 1 else []
    if inputs is None:
        chosen = [list(dict.fromkeys([*view.shapes, *(clock if STEP in briefing.state else [])])) for view in views]
    else:
        readable = [dict.fromkeys([*view.shapes, *entries_of(view), *clock]) for view in views]
        known = [name for names in readable for name in names]
        for name in inputs:
            if name not in known:
                raise WouldaError(f"Its inputs name {name!r}, which it does not see. {suggest(name, known)}")
        chosen = [[name for name in names if name in inputs] for names in readable]
    return Clone(briefing, rng, chosen, sample, policy, partial(_network, rng, hidden, updates, rate, device))


@imitator("causal-cloning", masks=True, structured=True)
def causal_cloning(
    briefing: Briefing,
    rng: BatchRng,
    graph: str | None = None,
    policy: Kind = None,
    hidden: Layers = (64, 64),
    updates: Updates = 1000,
    rate: Rate = 0.01,
    device: Device = "cpu",
) -> Clone:
    """`cloning` on inputs that meet the π-backdoor criterion, so that it earns what the expert earns.

    Where no inputs do, it refuses, and names the open path. A problem with no graph needs the option `graph`, in which
    the reward also stands for the next state. Zhang, Kumor and Bareinboim (2020); Kumor, Zhang and Bareinboim (2021).
    """
    demonstrations(briefing)
    inputs = causal_inputs(briefing, graph)
    return CausalClone(briefing, rng, inputs, True, policy, partial(_network, rng, hidden, updates, rate, device))
