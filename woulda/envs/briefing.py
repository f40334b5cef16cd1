"""All that an agent is told before it starts. It is plain data: nothing in it leads back to the problem."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from gymnasium import spaces

from woulda._base.arrays import Array
from woulda.envs.arms import Arms
from woulda.envs.episodes import Episodes, join_by_run
from woulda.envs.interface import BaseProblem
from woulda.envs.observations import Features, Observations
from woulda.envs.parent_laws import ParentLaws
from woulda.envs.problem import Problem
from woulda.envs.recall import Recall, recall_of
from woulda.envs.task import Decision
from woulda.scm_core.graphs.graph import Graph


@dataclass(frozen=True, eq=False)
class Logs:
    """The offline data of a batch of runs, as in docs/logs.md. Intents are not logged, but a natural action is one.

    Attributes:
        parts: The episodes of each domain and kind of action, in order of run.
        expected: Whether the weights are expected counts, with no sampling error.
        differs: By the number of each other domain, the variables whose mechanisms may differ there.
        randomised: Likewise, those among them that a trial set, beyond what the logged actions say.

    >>> import woulda
    >>> class Reader:
    ...     def __init__(self, briefing, rng):
    ...         seen = briefing.logs.observational
    ...         print(seen.steps.action, seen.steps.reward, seen.weight)
    ...     def act(self, obs, intent): return 0
    >>> rows = {"X": [0, 1, 1], "Y": [0, 1, 1]}
    >>> _ = woulda.train("greedy-casino", Reader, steps=1, logs={"observational": rows})  # doctest: +ELLIPSIS
    [0 1] [0. 1.] [1. 2.]
    ...
    """

    parts: tuple[Episodes, ...]
    expected: bool = False
    differs: Mapping[int, frozenset[str]] = field(default_factory=dict)
    randomised: Mapping[int, frozenset[str]] = field(default_factory=dict)

    @cached_property
    def observational(self) -> Episodes:
        """The steps in the problem's own domain that took the natural action."""
        return self._own(natural=True)

    @cached_property
    def experimental(self) -> Episodes:
        """The steps in the problem's own domain whose actions were imposed."""
        return self._own(natural=False)

    @property
    def foreign(self) -> list[tuple[Episodes, frozenset[str]]]:
        """Each part that comes from another domain, with the variables that differ there."""
        return [(part, self.differs[int(part.domain[0])]) for part in self.parts if part.domain[:1].any()]

    def map(self, change: Callable[[Episodes], Episodes]) -> "Logs":
        """Change every part in the same way.

        Args:
            change: A function from a part to its replacement.

        Returns:
            New logs.
        """
        return replace(self, parts=tuple(map(change, self.parts)))

    def _own(self, natural: bool) -> Episodes:
        found = []
        for part in self.parts:
            kept = (part.natural == natural) & (part.domain == 0)
            if kept.any():
                found.append(part if kept.all() else part.at(np.flatnonzero(kept)))
        return join_by_run(found) if found else self.parts[0].at(np.arange(0))


@dataclass(frozen=True, eq=False)
class Briefing:
    """What an agent may know.

    Attributes:
        runs: The size of its batch.
        steps: The length of each run, or 1 if it has no steps.
        arms: Its actions.
        observations: What it sees before it acts.
        decisions: The choices that it makes in turn. Step `t` makes the one at `t % len(decisions)`.
        masked: Whether some arms are ruled out at some steps. `act` and `recommend` then get a keyword `mask`.
        intent: Whether it sees its intent.
        graph: The causal graph, which may have more edges than the true one. It has no nodes where it is unknown.
        reward: The name of the reward.
        reward_range: The least and the most that one step pays, infinite where unknown.
        binary_reward: Whether every reward is 0 or 1.
        feedback: What is revealed after each action, with its values, or None if it is continuous.
        horizon: The step at which every episode terminates.
        time_limit: The step at which an episode is truncated.
        can_end: Whether an episode may terminate before its horizon.
        discount: The worth of a step's reward, as a share of the one before.
        objective: "cumulative", or "simple" where only the final recommendation matters.
        costs: The price of setting each target.
        state: What a step takes from earlier ones: `t`, `prev(V)`, or `prev(?)` if V is hidden.
        allowed: Which arms are worth playing at each observation, as `[obs, arm]`, if not all are and it is known. It
            leaves out those that are ruled out, and those past a decision's last value, which stand for that value.
        recall: How its observation shows the whole history of an episode, if it does.
        features: The problem's own way to turn observations into a policy's input.
        logs: Offline data, if the study grants them and the agent asks for them.
        model: A model of the problem, likewise.
        parents: The law of the reward's parents under each arm, for an agent that assumes it known.
        delay: How many further steps are played before a step reaches `update`.
        batch: How many steps reach `update` together, one call for each.
        blank_graph: Whether the graph was written with no edges, which is most likely a slip for "unknown".
        ending: The variables that decide whether an episode terminates before its horizon, if they are known.
        learns_model: Whether it is to fit a model of its own. It then has no `model`.

    >>> from woulda import Problem
    >>> Briefing.of(Problem.load("greedy-casino"), runs=1, steps=100).action_space
    Discrete(2)
    """

    runs: int
    steps: int
    arms: Arms
    observations: Observations
    decisions: tuple[Decision, ...]
    masked: bool
    intent: bool
    graph: Graph
    reward: str
    reward_range: tuple[float, float]
    binary_reward: bool
    feedback: Mapping[str, Array | None]
    horizon: int | None
    time_limit: int | None
    can_end: bool
    discount: float
    objective: str
    costs: Mapping[str, float]
    state: tuple[str, ...] = ()
    allowed: Array | None = None
    recall: Recall | None = None
    features: Features | None = None
    logs: Logs | None = None
    model: Problem | None = None
    parents: ParentLaws | None = None
    delay: int = 0
    batch: int = 1
    blank_graph: bool = False
    ending: tuple[str, ...] = ()
    learns_model: bool = False

    @classmethod
    def of(cls, problem: BaseProblem, runs: int, steps: int, intent: bool = False) -> "Briefing":
        """The briefing of a problem, with no logs or model.

        Args:
            problem: The problem.
            runs: The size of the agent's batch.
            steps: The length of each run.
            intent: Whether the agent sees its intent.

        Returns:
            The briefing.
        """
        rewards = problem.finite_values.get(problem.reward)
        binary = rewards is not None and set(rewards.tolist()) <= {0, 1}
        return cls(
            runs=runs,
            steps=steps,
            arms=problem.arms.briefed,
            observations=problem.observations,
            decisions=problem.decisions,
            masked=problem.masked,
            intent=intent,
            graph=Graph(()) if problem.graph is None else problem.graph,
            reward=problem.reward,
            reward_range=(0.0, 1.0) if binary else problem.reward_range,
            binary_reward=binary,
            feedback={name: problem.finite_values.get(name) for name in problem.feedback},
            horizon=problem.horizon,
            time_limit=problem.time_limit,
            can_end=problem.can_end,
            discount=problem.discount,
            objective=problem.objective,
            costs=dict(problem.costs),
            state=problem.state,
            allowed=problem.allowed,
            recall=recall_of(problem.intervened) if isinstance(problem, Problem) else None,
            features=problem.features,
            blank_graph=problem.has_blank_graph,
            ending=problem.ending if isinstance(problem, Problem) else (),
        )

    @property
    def action_space(self) -> spaces.Discrete | spaces.MultiDiscrete | spaces.Box:
        """The Gymnasium space of actions."""
        return self.arms.space()

    @property
    def observation_space(self) -> spaces.Space[object]:
        """The Gymnasium space of `obs`, which never holds the intent."""
        return self.observations.space()

    @property
    def intents(self) -> int:
        """How many intents the agent tells apart: 1 if it is blind."""
        return len(self.arms) if self.intent else 1

    @property
    def contexts(self) -> int:
        """The number of contexts, `obs * intents + intent`, or 0 if they are not finite."""
        return self.observations.count * self.intents

    @property
    def finite_feedback(self) -> dict[str, Array]:
        """The feedback that has values, in order."""
        return {name: values for name, values in self.feedback.items() if values is not None}

    @property
    def own_logs(self) -> list[Episodes]:
        """The logs that count as its own steps. A natural action shows its intent, but an experiment does not."""
        if self.logs is None:
            return []
        return [self.logs.observational] if self.intent else [self.logs.observational, self.logs.experimental]

    def context(self, obs: Array, intent: Array | None) -> Array:
        """Number an observation and an intent together.

        Args:
            obs: Each row's observation.
            intent: Each row's intent, which a blind agent's context ignores.

        Returns:
            Each row's context.
        """
        return obs * self.intents + intent if self.intent and intent is not None else obs
