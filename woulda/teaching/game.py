"""A problem played by hand. The game is the simulator itself, so the same seed with other actions is the same luck."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from woulda._base.arrays import Array
from woulda._base.printing import frame
from woulda.envs.logs.acting import arm_values
from woulda.envs.problem import Problem
from woulda.envs.simulator import Simulator, simulate
from woulda.envs.truth.base import episode_limit
from woulda.errors import WouldaError, whole

MAX_ROUNDS = 10_000
_BANDIT_ROUNDS = 20
_MOST_COMPARED = 5  # actions
_MOST_REVEALED = 6  # variables


class Move(NamedTuple):
    """One step that was played. `values` holds what was seen and what was hidden."""

    episode: int
    t: int
    gut: int
    arm: int
    reward: float
    values: dict[str, Any]
    feedback: dict[str, Any]


class Game:
    """Some rounds of a finite problem: single choices in a bandit, and whole episodes in a sequential problem.

    `table()` has its steps, `same_luck()` what other play would have won, and `report()` all that the player is told.
    """

    def __init__(self, problem: Problem, rounds: int | None, seed: int) -> None:
        if not len(problem.arms):
            raise WouldaError(f"{problem.name!r} has continuous actions. Play a problem with a finite set of them.")
        usual = 1 if problem.sequential else _BANDIT_ROUNDS
        self.rounds = whole("rounds", usual if rounds is None else rounds, MAX_ROUNDS)
        self.problem, self.seed, self.moves, self.finished_rounds = problem, seed, list[Move](), 0
        self.labels = [str(value) for value in arm_values(problem.arms)]
        self.hidden = _hidden_causes(problem)
        self._shown = [*filter(self._is_single, problem.roles.observe), *self.hidden[:_MOST_REVEALED]]
        self._simulator = simulate(problem, [0], seed, record=tuple(self._shown))

    @property
    def over(self) -> bool:
        """Whether every round has been played."""
        return self.finished_rounds == self.rounds

    @property
    def t(self) -> int:
        """The step within the present round."""
        return int(self._simulator.t[0])

    @property
    def gut(self) -> int | None:
        """The action that the player is about to take unthinkingly, if the problem lets them know it."""
        return int(self._simulator.natural[0]) if self.problem.reveals_intent else None

    @property
    def scene(self) -> str:
        """What the player sees before choosing. The problem's own drawing is given only the observed variables."""
        seen = {name: rows[0] for name, rows in self.problem.observations.decode(self._simulator.obs).items()}
        if self.problem.hooks.text:
            with contextlib.suppress(KeyError):
                return self.problem.hooks.text(seen)
        return assignments(seen)

    @property
    def score(self) -> float:
        """The sum of the rewards so far, discounted within each round."""
        return float(sum(move.reward * self.problem.discount**move.t for move in self.moves))

    def choose(self, arm: int) -> Move:
        """Play one action, by its number."""
        if self.over:
            raise WouldaError(f"The game is over after {self.rounds} rounds. Ask for more with rounds=.")
        t, gut = self.t, int(self._simulator.natural[0])
        step = self._simulator.step([arm])
        values = {name: self._simulator.recorded[name][0].item() for name in self._shown}
        feedback = {name: rows[0] for name, rows in step.feedback.items() if name != self.problem.roles.reward}
        self.moves.append(Move(self.finished_rounds, t, gut, arm, float(step.reward[0]), values, feedback))
        self.finished_rounds += int(step.terminated[0] or step.truncated[0])
        return self.moves[-1]

    def table(self, last: int | None = None) -> pl.DataFrame:
        """Each step, or the `last` few: its hidden causes, and what each action would have paid at that very step."""
        moves, rows = self.moves[-last:] if last else self.moves, []
        others = {f"if {self.labels[arm]}": self._instead(moves, arm) for arm in self._compared()} if moves else {}
        for place, move in enumerate(moves):
            row: dict[str, Any] = {"round": move.episode + 1} | (
                {"step": move.t + 1} if self.problem.sequential else {}
            )
            own: dict[str, Any] = {"gut feeling": self.labels[move.gut]} if self.problem.roles.action else {}
            own |= {"you chose": self.labels[move.arm], "you got": move.reward}
            row |= {f"{name} " if name in row else name: value for name, value in move.values.items()}
            rows.append(row | own | {title: float(paid[place]) for title, paid in others.items()})
        return frame(rows)

    def same_luck(self) -> dict[str, float]:
        """The score of the player, and of other ways to play the same rounds on the very same luck."""
        if not self.moves:
            return {"you": 0.0}
        natural = "following your gut" if self.problem.roles.action else "setting nothing"
        scores = {"you": self.score, natural: self._score_of(lambda simulator: simulator.natural)}
        if (table := self.problem.truth.table) is not None:
            scores["the best policy"] = self._score_of(lambda simulator: table.gap[simulator.situation].argmin(axis=1))
        for arm in self._compared():
            scores[f"always {self.labels[arm]}"] = self._score_of(_always(arm))
        return scores

    def report(self) -> str:
        """All that the player is told at the end."""
        from woulda.teaching.debrief import debrief

        return debrief(self)

    def __repr__(self) -> str:
        return f"<Game of {self.problem.name!r}: {self.score:.4g} in {self.finished_rounds} of {self.rounds} rounds>"

    def _compared(self) -> list[int]:
        """Every action or, where they are many, those that the player chose most."""
        if len(self.labels) <= _MOST_COMPARED:
            return list(range(len(self.labels)))
        arms, counts = np.unique([move.arm for move in self.moves], return_counts=True)
        return sorted(arms[np.argsort(-counts, kind="stable")[:_MOST_COMPARED]].tolist())

    def _again(self, episodes: Array, situation: tuple[str, ...] = ()) -> Simulator:
        """These rounds from their starts, side by side."""
        return simulate(self.problem, 0 * episodes, self.seed, episode=episodes, feedback=False, situation=situation)

    def _score_of(self, policy: Callable[[Simulator], Array]) -> float:
        """A round that the player left unfinished counts for as many steps as they played."""
        problem, episodes = self.problem, np.arange(self.moves[-1].episode + 1)
        simulator, score = self._again(episodes, problem.truth.situation), 0.0
        steps = np.where(episodes < self.finished_rounds, episode_limit(problem), self.t)
        alive = steps > 0
        for t in range(steps.max()):
            step = simulator.step(policy(simulator))
            score += float(step.reward[alive].sum()) * problem.discount**t
            alive &= ~(step.terminated | step.truncated) & (t + 1 < steps)
            if not alive.any():
                break
        return score

    def _instead(self, moves: list[Move], arm: int) -> Array:
        """The reward of each move, had the player come to it in the same way and then chosen `arm`."""
        episodes, steps = np.array([(move.episode, move.t) for move in moves]).T
        played = np.array([move.arm for move in self.moves])
        first = np.searchsorted([move.episode for move in self.moves], episodes)
        simulator, paid = self._again(episodes), np.zeros(len(moves))
        for t in range(steps.max() + 1):
            reward = simulator.step(np.where(t < steps, played[first + np.minimum(t, steps)], arm)).reward
            paid[t == steps] = reward[t == steps]
        return paid

    def _is_single(self, name: str) -> bool:
        return self.problem.played.probe[name].ndim == 1


def assignments(values: dict[str, Any]) -> str:
    """Variables and their values, on one line."""
    return ", ".join(f"{name} = {np.array2string(np.asarray(value), precision=3)}" for name, value in values.items())


def _always(arm: int) -> Callable[[Simulator], Array]:
    return lambda simulator: np.full(simulator.size, arm)


def _hidden_causes(problem: Problem) -> list[str]:
    """The single values that the player never sees and cannot affect, with the causes of the gut feeling first."""
    played, scm = problem.played, problem.scm
    told = {*problem.roles.observe, *problem.feedback, *problem.roles.targets, *played.after, "t"}
    causes = played.system.ancestors([problem.roles.reward, *played.after, *filter(None, [played.intent])])
    own = {*scm.system.inputs, *scm.noise, *scm.equations}
    names = [name for name in causes if name in own and name not in told and played.probe[name].ndim == 1]
    of_gut = set(played.system.ancestors([played.intent])) if played.intent else set()
    return sorted(names, key=lambda name: name not in of_gut)
