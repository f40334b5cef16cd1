"""How `auto` plays where continuous variables lie between the arms and the reward: `linsem-thompson`, with tests."""

import math
from collections import defaultdict
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from functools import partial

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import BoundKernel, inplace_kernel
from woulda.agents.auto.guard import GROWTH
from woulda.agents.auto.logged_lines import Moments, contradicted, logged_moments, merged
from woulda.agents.auto.residuals import Residuals, count_residual
from woulda.agents.continuous.linear_sem import (
    BRANCHES,
    LinearSemAgent,
    RunPosterior,
    SeenMoments,
    fit_weights,
    node_variance,
)
from woulda.agents.protocol import BatchRng
from woulda.envs.briefing import Briefing
from woulda.envs.linear_means import LinearGraph, mechanism_mean
from woulda.envs.step import Step
from woulda.errors import WouldaError
from woulda.scm_core.language.labels import is_text

_PROBE_EVERY = 100  # rounds


class LinearMechanisms(LinearSemAgent):
    """It also tests each regression's form on the rounds that it has yet to learn, and its logs against those."""

    def __init__(self, briefing: Briefing, rng: BatchRng) -> None:
        super().__init__(replace(briefing, logs=None), rng, 1.0, None, BRANCHES)
        self.briefing = briefing
        graph = self.graph
        self._owners = np.repeat(self.variables, np.diff(graph.starts[1:])).tolist()
        inputs = [[self.variables[node - 1] for node in row[row > 0]] for row in graph.parents]
        self.residuals = Residuals(briefing.runs, list(zip(self._owners, inputs, strict=True)))
        rounds = self._played, self._seen
        self._check = BoundKernel(_count_residuals, graph, self.moments, self._work, *rounds, self.residuals.cells)
        self._due = 0
        self._own = deepcopy(self.moments)
        explore_alone, self._learn_own = self._kernels_on(self._own)
        self._logged = dict(logged_moments(self))
        self.logs_read = [kind for kind, logged in self._logged.items() if logged.counts.any()]
        self._explorers = [self._explore] * _PROBE_EVERY
        if any(kind.domain for kind in self._logged):
            self._explorers[0] = explore_alone
        self._acted = 0
        self._dropped = defaultdict[str, Array](partial(np.zeros, briefing.runs, bool))
        if self._logged:
            self._recount(np.arange(briefing.runs))

    @classmethod
    def suiting(cls, briefing: Briefing, rng: BatchRng) -> "LinearMechanisms | None":
        """The agent, if the feedback shows a continuous cause of the reward and `linsem-thompson` could play."""
        if briefing.masked or all(
            values is not None for name, values in briefing.feedback.items() if name != briefing.reward
        ):
            return None
        try:
            found = cls(briefing, rng)
        except WouldaError:
            return None
        return found if set(found.variables[:-1]) - set(briefing.finite_feedback) else None

    def act_checked(self, obs: Array, intent: Array | None, t: Array) -> Array:
        """Now and then it plays as if it had no logs, or else what another domain condemns would never be tested."""
        self._explore = self._explorers[self._acted % _PROBE_EVERY]
        self._acted += 1
        return super().act_checked(obs, intent, t)

    def update_checked(self, step: Step) -> None:
        """Test the regressions on a round, and then add it to them."""
        feedback = dict(step.feedback)
        for name in self.variables[:-1]:
            if feedback[name].ndim > 1 or is_text(feedback[name]):  # The briefing does not tell.
                feedback[name] = np.zeros(self.briefing.runs)
                for run in np.flatnonzero(~self.residuals.failed).tolist():
                    self.residuals.fail(run, f"{name} is not a single number")
        self._read(step._replace(feedback=feedback))
        self._check()
        self._learn()
        if self._logged:
            self._learn_own()
        if self.moments.rounds[0] >= self._due:
            self._due = math.ceil(self.moments.rounds[0] * GROWTH) + 2
            self._test_logs()
            self.residuals.test()

    def conclude(self) -> Mapping[str, Array]:
        return {**self.residuals.found, **self._dropped}

    def _test_logs(self) -> None:
        """Drop each log that its own rounds contradict. The misses of lines that rested on it then say nothing."""
        for kind, logged in self._logged.items():
            is_wrong = contradicted(self.graph, Moments.of(self._own), logged)
            for run in np.flatnonzero(is_wrong.any(axis=1)):
                name = self._owners[is_wrong[run].argmax()]
                self._dropped[f"The {kind} contradict its own steps on {name}, so it dropped them."][run] = True
                logged.counts[run] = self.residuals.cells[run] = 0
                self._recount(np.array([run]))

    def _recount(self, runs: Array) -> None:
        """Base some runs' regressions on their own rounds, and on the logs that they still believe."""
        parts = [Moments(*(each[runs] for each in part)) for part in (Moments.of(self._own), *self._logged.values())]
        for kept, fresh in zip(Moments.of(self.moments), merged(parts), strict=True):
            kept[runs] = fresh


@inplace_kernel
def _count_residuals(
    graph: LinearGraph, moments: SeenMoments, work: RunPosterior, choices: Array, seen: Array, cells: Array
) -> None:
    for run in range(len(seen)):
        seen[run, 0] = 1.0
        for node in range(1, seen.shape[1]):
            mechanism = graph.starts[node] + choices[run, node]
            width = graph.widths[mechanism]
            if width == 1 or moments.counts[run, mechanism] < 2 * width + 2:
                continue
            fit_weights(graph, moments, work, run, node, mechanism)
            residual = seen[run, node] - mechanism_mean(graph, work.weights, mechanism, seen[run])
            for slot in range(1, width):
                parent = graph.parents[mechanism, slot]
                gap = seen[run, parent] - moments.means[run, mechanism, slot]
                work.direction[slot - 1] = gap / math.sqrt(node_variance(moments, run, parent))
            count_residual(cells[run, mechanism], work.direction, width - 1, residual / work.sds[mechanism])
