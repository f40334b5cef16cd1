"""Records of samples, from an agent's own steps or from logs, and the counts that they add to tables."""

from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import inline_kernel, inplace_kernel
from woulda.agents.factored.shown import ACTION, CLOCK, ENDED, FEEDBACK, INTENT, NEXT_OBS, OBS, fields_of
from woulda.agents.kernel_agent import Turn
from woulda.agents.waiting import longest_wait
from woulda.envs.briefing import Briefing
from woulda.envs.episodes import Episodes
from woulda.envs.simulator.episodes import TERMINATED
from woulda.offline.mechanisms import TableLayout, row_of
from woulda.scm_core.language.labels import positions

_REMEMBERED = 8192  # samples, from which a table that was widened is counted again


class Samples(NamedTuple):
    """Some `rows` of `records[row, field]` and of their `reward`, each with its `weight` and its `run`."""

    records: Array
    reward: Array
    rows: Array
    weight: Array
    run: Array

    @classmethod
    def logged(cls, briefing: Briefing, episodes: Episodes, natural: bool) -> "Samples":
        """The samples of logs. An action that came `natural`ly shows its intent."""
        turns = len(briefing.decisions)
        if turns > 1:
            episodes = episodes.take(np.flatnonzero(episodes.lengths == turns))
        steps = episodes.steps
        records = np.full((episodes.rows, fields_of(briefing)), -1, np.int32)
        records[:, OBS], records[:, ACTION], records[:, CLOCK] = steps.obs, steps.action, steps.t
        records[:, NEXT_OBS] = steps.next_obs
        records[:, INTENT] = steps.action if natural else -1
        records[:, ENDED] = np.where(steps.t + 1 == briefing.horizon, -1, steps.terminated)
        for field, (name, values) in enumerate(briefing.finite_feedback.items(), FEEDBACK):
            if name in (steps.feedback or ()):
                records[:, field] = positions(values, steps.feedback[name])
        last = slice(turns - 1, None, turns)
        reward, weight = np.array([steps.reward[last], episodes.weight[last]], float)
        records = records.reshape(-1, turns * fields_of(briefing))
        return cls(records, reward, np.arange(len(records)), weight, episodes.run[last].astype(np.int64))

    def of_runs(self, runs: Array) -> "Samples":
        """Those of some runs, in rising order, which are numbered afresh."""
        kept = np.isin(self.run, runs)
        return self._replace(rows=self.rows[kept], weight=self.weight[kept], run=np.searchsorted(runs, self.run[kept]))


class Journal(NamedTuple):
    """Each run's latest samples. Sample n lies in slot n modulo their number."""

    records: Array  # [run, slot, field]
    reward: Array  # [run, slot]
    written: Array  # one item: how many samples are whole
    turns: int  # the steps of a sample
    intents: int
    horizon: int  # or 0

    @classmethod
    def of(cls, briefing: Briefing) -> "Journal":
        """An empty journal, with room for all the steps that can come at once."""
        turns = len(briefing.decisions)
        shape = briefing.runs, _REMEMBERED + longest_wait(briefing)
        records = np.zeros((*shape, turns * fields_of(briefing)), np.int32)
        return cls(records, np.zeros(shape), np.zeros(1, np.int64), turns, briefing.intents, briefing.horizon or 0)

    def room(self, read: int) -> int:
        """How many steps may be played before a sample after the first `read` could be lost."""
        return (_REMEMBERED - 2 - int(self.written[0]) + read) * self.turns

    def since(self, first: int, runs: Array) -> Samples:
        """The samples of some runs from the `first` on, as far as they are remembered. The runs are numbered afresh."""
        slots, written = self.reward.shape[1], int(self.written[0])
        latest = np.arange(max(first, written - slots + 1), written) % slots
        rows = np.add.outer(runs * slots, latest).ravel()
        records = self.records.reshape(self.reward.size, -1)
        return Samples(records, self.reward.ravel(), rows, np.ones(len(rows)), np.arange(len(runs)).repeat(len(latest)))


@inline_kernel
def write(journal: Journal, turn: Turn) -> None:
    """Record the step just played. At the horizon every episode ends, so that step shows no ending."""
    slot = journal.written[0] % journal.reward.shape[1]
    fields = FEEDBACK + len(turn.feedback)
    intents = np.uint32(journal.intents)
    for run in range(len(turn.t)):
        t = turn.t[run]
        record = journal.records[run, slot, min(t, journal.turns - 1) * fields :]
        record[OBS], record[INTENT] = divmod(np.uint32(turn.context[run]), intents)
        record[ACTION] = turn.action[run]
        record[NEXT_OBS] = np.uint32(turn.next_context[run]) // intents
        record[ENDED] = -1 if t + 1 == journal.horizon else turn.ended[run] == TERMINATED
        record[CLOCK] = t
        for variable in range(len(turn.feedback)):
            record[FEEDBACK + variable] = turn.feedback[variable, run]
        journal.reward[run, slot] = turn.reward[run]
    journal.written[0] += turn.t[0] >= journal.turns - 1


@inplace_kernel
def add_counts(
    samples: Samples, sources: Array, layout: TableLayout, tables: Array, paid: int, codes: Array, counts: Array
) -> None:
    """Add samples to `counts[run, cell]` of those `tables` whose variables they all show.

    Each row of `sources` is a `Source`, and `paid` is that of the reward. `codes[variable, 1]` is scratch space.
    """
    for place in range(len(samples.rows)):
        record, own = samples.records[samples.rows[place]], counts[samples.run[place]]
        weight, reward = samples.weight[place], samples.reward[samples.rows[place]]
        whole = True
        for variable in range(len(sources)):
            source = sources[variable]
            entry = record[source[0]] - source[2]
            position = np.uint32(entry) // np.uint32(source[3]) % np.uint32(source[4])
            codes[variable, 0] = min(np.int64(position), source[1] - 1) if entry >= 0 else -1
            whole &= entry >= 0
        for table in tables:
            variable = layout.variable[table]
            known = codes[variable, 0] >= 0
            if not whole:
                for given in range(layout.given_starts[table], layout.given_starts[table + 1]):
                    known &= codes[layout.given[given], 0] >= 0
            if known:
                cell = row_of(layout, table, codes, 0) + codes[variable, 0]
                own[cell] += weight
                if variable == paid:
                    own[cell + 1] += weight * reward
                    own[cell + 2] += weight * reward * reward
