"""How `auto` plays where continuous variables lie between the arms and the reward: `linsem-thompson`, with tests."""

import math
from collections.abc import Mapping

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import BoundKernel, inplace_kernel
from woulda.agents.auto.guard import GROWTH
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


class LinearMechanisms(LinearSemAgent):
    """It also tests each regression's form on the rounds that it has yet to learn."""

    def __init__(self, briefing: Briefing, rng: BatchRng) -> None:
        super().__init__(briefing, rng, 1.0, None, BRANCHES)
        graph = self.graph
        owners = np.repeat(self.variables, np.diff(graph.starts[1:])).tolist()
        inputs = [[self.variables[node - 1] for node in row[row > 0]] for row in graph.parents]
        self.residuals = Residuals(briefing.runs, list(zip(owners, inputs, strict=True)))
        rounds = self._played, self._seen
        self._check = BoundKernel(_count_residuals, graph, self.moments, self._work, *rounds, self.residuals.cells)
        self._due = 0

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
        if self.moments.rounds[0] >= self._due:
            self._due = math.ceil(self.moments.rounds[0] * GROWTH) + 2
            self.residuals.test()

    def conclude(self) -> Mapping[str, Array]:
        return dict(self.residuals.found)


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
