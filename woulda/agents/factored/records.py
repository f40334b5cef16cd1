"""Records of samples, from an agent's own steps or from logs, and the counts that they add to tables."""

from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import inline_kernel, inplace_kernel
from woulda.agents.factored.shown import ACTION, CLOCK, ENDED, FEEDBACK, INTENT, NEXT_OBS, OBS, fields_of
from woulda.agents.kernel_agent import Turn
from woulda.agents.state import expect_below, restorable
from woulda.agents.waiting import longest_wait
from woulda.envs.briefing import Briefing
from woulda.envs.episodes import Episodes
from woulda.envs.simulator.episodes import TERMINATED
from woulda.offline.mechanisms import TableLayout
from woulda.scm_core.language.labels import positions

_BLOCK = 256  # samples that are counted together
_UNKNOWN = 2**30  # a position that puts its cell past every table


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
        records[:, NEXT_OBS] = (
            steps.next_obs if episodes.has_next is None else np.where(episodes.has_next, steps.next_obs, -1)
        )
        records[:, INTENT] = steps.action if natural else -1
        records[:, ENDED] = np.where(steps.t + 1 == briefing.horizon, -1, steps.terminated)
        for field, (name, values) in enumerate(briefing.finite_feedback.items(), FEEDBACK):
            if name in (steps.feedback or ()):
                records[:, field] = positions(values, steps.feedback[name])
        last = slice(turns - 1, None, turns)
        reward, weight = np.array([steps.reward[last], episodes.weight[last]], float)
        records = records.reshape(-1, turns * fields_of(briefing))
        return cls(records, reward, np.arange(len(records)), weight, episodes.run[last].astype(np.int64))

    @property
    def unseen_endings(self) -> Array:
        """Whether each record ended its episode early, in a state that it does not show."""
        return np.asarray((self.records[:, NEXT_OBS] < 0) & (self.records[:, ENDED] > 0))

    def of_runs(self, runs: Array) -> "Samples":
        """Those of some runs, in rising order, which are numbered afresh."""
        kept = np.isin(self.run, runs)
        return self._replace(rows=self.rows[kept], weight=self.weight[kept], run=np.searchsorted(runs, self.run[kept]))


class Logged(NamedTuple):
    """A kind of log."""

    natural: bool
    domain: int = 0

    @classmethod
    def of(cls, part: Episodes) -> "Logged":
        """That of a part of the logs."""
        return cls(bool(part.natural.any()), int(part.domain[0]))

    def __str__(self) -> str:
        kind = "observational" if self.natural else "experimental"
        return f"{kind} logs of source {self.domain}" if self.domain else f"{kind} logs"


def logs_of(briefing: Briefing) -> dict[Logged, Samples]:
    """The samples of each kind of log that an agent has."""
    logs = briefing.logs
    if logs is None:
        return {}
    parts = [part for part in (logs.observational, logs.experimental, *(part for part, _ in logs.foreign)) if part.rows]
    kinds = [Logged.of(part) for part in parts]
    return {kind: Samples.logged(briefing, part, kind.natural) for kind, part in zip(kinds, parts, strict=True)}


@restorable(changing="records written")
class Journal(NamedTuple):
    """Each run's latest samples. Sample n lies in slot n modulo their number."""

    records: Array  # [run, slot, field]
    reward: Array  # [run, slot]
    written: Array  # one item: how many samples are whole
    kept: int  # how many samples it holds, apart from those that can come at once after a wait
    turns: int  # the steps of a sample
    intents: int
    horizon: int  # or 0

    @classmethod
    def of(cls, briefing: Briefing, steps: int) -> "Journal":
        """An empty journal of so many `steps`, with room for all that can come at once."""
        turns = len(briefing.decisions)
        kept = max(steps // turns, 2)
        shape = briefing.runs, kept + longest_wait(briefing) // turns + 2
        records = np.zeros((*shape, turns * fields_of(briefing)), np.int32)
        written = np.zeros(1, np.int64)
        return cls(records, np.zeros(shape), written, kept, turns, briefing.intents, briefing.horizon or 0)

    def room(self, read: int) -> int:
        """How many steps may be played before a sample after the first `read` could be lost."""
        return (self.kept - 1 - int(self.written[0]) + read) * self.turns

    def since(self, first: int, runs: Array) -> Samples:
        """The samples of some runs from the `first` on, as far as they are remembered. The runs are numbered afresh."""
        slots, written = self.reward.shape[1], int(self.written[0])
        latest = np.arange(max(first, written - slots + 1), written) % slots
        rows = np.add.outer(runs * slots, latest).ravel()
        records = self.records.reshape(self.reward.size, -1)
        return Samples(records, self.reward.ravel(), rows, np.ones(len(rows)), np.arange(len(runs)).repeat(len(latest)))

    def restored(self, briefing: Briefing) -> None:
        """Kernels keep the positions that they read from records within their tables, unless those are vast."""
        expect_below(self.written, 2**31)
        expect_below(self.records, 2**30, start=-1)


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


def add_counts(samples: Samples, sources: Array, layout: TableLayout, tables: Array, paid: int, counts: Array) -> None:
    """Add samples to `counts[run, cell]` of those `tables` whose variables they all show.

    Each row of `sources` is a `Source`, and `paid` is that of the reward.
    """
    codes, cells = np.empty((len(sources), _BLOCK), np.uint32), np.empty(_BLOCK, np.uint64)
    _add_counts(samples, sources, layout, tables, paid, codes, cells, counts)


@inline_kernel
def _decode(records: Array, rows: Array, source: Array, codes: Array) -> None:
    """A variable's position in some records. It divides real numbers, since that vectorises."""
    field, last, offset, stride, modulus = source[0], source[1] - 1.0, source[2], float(source[3]), float(source[4])
    for place in range(len(rows)):
        codes[place] = records[np.uint64(rows[place]), np.uint64(field)] - offset
    for place in range(len(rows)):
        entry = np.int32(codes[place])
        higher = np.floor(entry / stride)
        position = np.int32(min(higher - np.floor(higher / modulus) * modulus, last))
        codes[place] = position if entry >= 0 else _UNKNOWN


@inplace_kernel
def _add_counts(
    samples: Samples,
    sources: Array,
    layout: TableLayout,
    tables: Array,
    paid: int,
    codes: Array,
    cells: Array,
    counts: Array,
) -> None:
    for first in range(0, len(samples.rows), _BLOCK):
        rows, weight, run = samples.rows[first : first + _BLOCK], samples.weight[first:], samples.run[first:]
        for variable in range(len(sources)):
            _decode(samples.records, rows, sources[variable], codes[variable])
        for table in tables:
            start, own = np.uint64(layout.starts[table]), codes[layout.variable[table]]
            for place in range(len(rows)):
                cells[place] = start + own[place]
            for given in range(layout.given_starts[table], layout.given_starts[table + 1]):
                stride, other = np.uint64(np.uint32(layout.strides[given])), codes[layout.given[given]]
                for place in range(len(rows)):
                    cells[place] += stride * other[place]
            for place in range(len(rows)):
                if cells[place] < _UNKNOWN:
                    counts[np.uint64(run[place]), cells[place]] += weight[place]
            if layout.variable[table] == paid:
                for place in range(len(rows)):
                    if cells[place] < _UNKNOWN:
                        reward, cell = samples.reward[rows[place]], np.int64(cells[place])
                        counts[run[place], cell + 1] += weight[place] * reward
                        counts[run[place], cell + 2] += weight[place] * reward * reward
