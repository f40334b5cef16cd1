"""A problem played by hand. The game is the simulator itself, so one seed meets the same noise whatever is played."""

import contextlib
import itertools
import math
import textwrap
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl

from woulda._base.arrays import Array
from woulda._base.limits import MAX_OBJECTS
from woulda._base.printing import frame, number, to_terminal
from woulda.envs.intervened import Stage
from woulda.envs.naming import arm_values
from woulda.envs.observations import InformationSets
from woulda.envs.problem import Problem
from woulda.envs.simulator import Options, Simulator
from woulda.envs.task import episode_limit
from woulda.errors import WouldaError, listing, printable, whole

_ROUND_LIMIT = MAX_OBJECTS // 10  # A round keeps about ten objects.
_BANDIT_ROUNDS = 20
_ACTIONS_COMPARED = 5
_CAUSES_REVEALED = 6
_STEPS_REPORTED = 30
_EQUATIONS_REPORTED = 8
_EDGES_REPORTED = 20
_WIDTH = 100


class Move(NamedTuple):
    """One step that was played. `values` holds what was seen and what was hidden.

    Of several decisions, only the last shows what was hidden.
    """

    episode: int
    t: int
    gut: int
    arm: int
    reward: float
    values: dict[str, object]
    feedback: dict[str, object]


class GameSession:
    """Some rounds of a finite problem: single choices in a bandit, and whole episodes in a sequential problem.

    `table()` has its steps, `same_luck()` what other play would have won, and `report()` all that the player is told.
    """

    def __init__(self, problem: Problem, rounds: int | None, seed: int) -> None:
        if not len(problem.arms):
            raise WouldaError(f"{problem.name!r} has {problem.arms}. Play a problem with numbered arms.")
        usual = 1 if problem.sequential else _BANDIT_ROUNDS
        self.rounds = whole("rounds", usual if rounds is None else rounds, _ROUND_LIMIT)
        self.problem = problem
        self.seed = seed
        self.moves: list[Move] = []
        self.finished_rounds = 0
        self._labels = [[str(value) for value in arm_values(stage.arms)] for stage in problem.intervened.stages]
        self.hidden = problem.hidden_causes
        seen = {} if problem.roles.decisions else problem.observations.shapes
        self._shown = [name for name, shape in seen.items() if not shape] + self.hidden[:_CAUSES_REVEALED]
        self._simulator = problem.simulate([0], seed, Options(record=tuple(self._shown)))

    @property
    def over(self) -> bool:
        """Whether every round has been played."""
        return self.finished_rounds == self.rounds

    @property
    def t(self) -> int:
        """The step within the present round."""
        return int(self._simulator.t[0])

    @property
    def stage(self) -> Stage:
        """The present decision."""
        return self.problem.intervened.stages[self._turn(self.t)]

    @property
    def labels(self) -> list[str]:
        """What the present decision's actions are called."""
        return self._labels[self._turn(self.t)]

    @property
    def allowed(self) -> list[int]:
        """The numbers of those that may be played now."""
        mask = self._simulator.mask
        return list(range(len(self.labels))) if mask is None else np.flatnonzero(mask[0]).tolist()

    @property
    def gut(self) -> int | None:
        """The action that the player is about to take unthinkingly, if the problem lets them know it."""
        return int(self._simulator.natural[0]) if self.problem.reveals_intent else None

    @property
    def scene(self) -> str:
        """What the player sees before choosing. The problem's own drawing is given only the observed variables."""
        seen = self._seen()
        if self.problem.hooks.text:
            with contextlib.suppress(KeyError):
                return self.problem.hooks.text(seen)
        return assignments(seen)

    @property
    def score(self) -> float:
        """The sum of the rewards so far, discounted within each round."""
        return float(sum(move.reward * self.problem.discount**move.t for move in self.moves))

    def require_allowed(self, arm: int) -> None:
        """Refuse an action that is ruled out now.

        Args:
            arm: Its number.
        """
        if self.problem.masked and arm in range(len(self.labels)) and arm not in self.allowed:
            choices = listing(self.labels[each] for each in self.allowed)
            raise WouldaError(f"{self.labels[arm]!r} is ruled out here. Choose one of {choices}.")

    def choose(self, arm: int) -> Move:
        """Play one action.

        Args:
            arm: Its number.

        Returns:
            The step that was played.
        """
        if self.over:
            raise WouldaError(f"The game is over after {self.rounds} rounds. Ask for more with rounds=.")
        problem = self.problem
        t = self.t
        self.require_allowed(arm)
        gut = int(self._simulator.natural[0])
        seen = self._seen() if problem.roles.decisions else {}
        step = self._simulator.step(self.stage.arms.check([arm], 1))
        values = {name: value.item() for name, value in seen.items() if not value.ndim}
        feedback = {}
        if step.terminated[0] or not problem.roles.decisions:
            values |= {name: self._simulator.recorded[name][0].item() for name in self._shown}
            feedback = {name: step.feedback[name][0] for name in problem.feedback if name != problem.reward}
        self.moves.append(Move(self.finished_rounds, t, gut, arm, float(step.reward[0]), values, feedback))
        self.finished_rounds += int(step.terminated[0] or step.truncated[0])
        return self.moves[-1]

    def table(self, last: int | None = None) -> pl.DataFrame:
        """Each step with its hidden causes, and what each action would have paid at that very step.

        For one of several decisions, that is what the round would have paid, with the player's other choices as they
        were, for its first five values. An action that was ruled out is left blank.

        Args:
            last: How many of the last steps to show. By default, all.

        Returns:
            One row a step.
        """
        moves = self.moves[-last:] if last else self.moves
        if not moves:
            return frame([])
        if self.problem.roles.decisions:
            return self._table_of_decisions(moves)
        others = {f"if {self.labels[arm]}": self._instead(moves, arm) for (arm,) in self._compared()}
        rows = []
        for place, move in enumerate(moves):
            row: dict[str, object] = {"round": move.episode + 1}
            if self.problem.sequential:
                row["step"] = move.t + 1
            row |= {f"{name} " if name in row else name: value for name, value in move.values.items()}
            if self.problem.roles.action:
                row["gut feeling"] = self.labels[move.gut]
            row["you chose"] = self.labels[move.arm]
            row["you got"] = move.reward
            row |= {title: float(paid[place]) for title, paid in others.items()}
            rows.append(row)
        return frame(rows)

    def same_luck(self) -> dict[str, float]:
        """The score of the player, and of other ways to play the same rounds with the very same noise."""
        if not self.moves:
            return {"you": 0.0}
        problem = self.problem
        natural = "setting nothing" if problem.roles.intervene else "following your gut"
        scores = {"you": self.score, natural: self._score_of(lambda simulator: simulator.natural)}
        table = problem.truth.table
        if problem.roles.decisions:
            with contextlib.suppress(WouldaError):  # No table may hold it.
                best = problem.optimum.policy_with_intent
                way = "the best policy found" if problem.optimum.kind == "local optimum" else "the best policy"
                scores[way] = self._score_of(lambda simulator: simulator.ask(best).actions)
        elif table is not None:
            scores["the best policy"] = self._score_of(partial(_least_regret, table.gap))
        for plan in self._compared():
            chosen = [labels[arm] for labels, arm in zip(self._labels, plan, strict=True)]
            if problem.roles.decisions:
                chosen = [f"{name} = {label}" for name, label in zip(problem.arms.targets, chosen, strict=True)]
            way = f"always {', '.join(chosen)}{', where allowed' if problem.masked else ''}"
            scores[way] = self._score_of(partial(_by_plan, plan))
        return scores

    def report(self) -> str:
        """All that the player is told at the end."""
        return _debrief(self)

    def __repr__(self) -> str:
        return f"<Game of {self.problem.name!r}: {self.score:.4g} in {self.finished_rounds} of {self.rounds} rounds>"

    def _turn(self, t: int) -> int:
        """The number of the decision that a step makes."""
        return t % len(self._labels)

    def _seen(self) -> dict[str, Array]:
        observations, obs = self.problem.observations, self._simulator.obs
        own = observations.own(self.t, obs) if isinstance(observations, InformationSets) else obs
        return {name: rows[0] for name, rows in self.stage.observations.decode(own).items()}

    def _compared(self) -> list[tuple[int, ...]]:
        """Every plan of an action for each decision or, where they are many, those that the player chose most."""
        sizes = [len(labels) for labels in self._labels]
        if math.prod(sizes) <= _ACTIONS_COMPARED:
            return list(itertools.product(*map(range, sizes)))
        arms = [move.arm for move in self.moves]
        counts = Counter(sorted(zip(*(arms[turn :: len(sizes)] for turn in range(len(sizes))), strict=False)))
        return sorted(plan for plan, _ in counts.most_common(_ACTIONS_COMPARED))

    def _table_of_decisions(self, moves: list[Move]) -> pl.DataFrame:
        """A round that the player left unfinished has no reward, and shows nothing hidden."""
        turns = len(self._labels)
        done = [move for move in moves if move.episode < self.finished_rounds]
        paid = [self._round_instead(done, arm) for arm in range(min(len(self.problem.arms), _ACTIONS_COMPARED))]
        rows = []
        for place, move in enumerate(moves):
            labels = self._labels[move.t]
            sees = self.problem.decisions[move.t].sees
            row: dict[str, object] = {"round": move.episode + 1, "decision": self.problem.arms.targets[move.t]}
            end = self.moves[(move.episode + 1) * turns - 1] if place < len(done) else None
            row |= {f"{name} " if name in row else name: end and end.values[name] for name in self._shown}
            row["you saw"] = assignments({name: move.values[name] for name in sees if name in move.values})
            row |= {"gut feeling": labels[move.gut], "you chose": labels[move.arm], "you got": end and end.reward}
            others = [(label, rewards[place]) for label, rewards in zip(labels, paid, strict=False) if end]
            shown = [f"{label}: {number(reward)}" for label, reward in others if not math.isnan(reward)]
            rows.append(row | {"with each choice": ", ".join(shown)})
        return frame(rows)

    def _again(self, episodes: Array, situation: tuple[tuple[str, ...], ...] = ()) -> Simulator:
        """These rounds from their starts, side by side."""
        options = Options(episode=episodes, feedback=False, situation=situation)
        return self.problem.simulate(np.zeros_like(episodes), self.seed, options)

    def _score_of(self, policy: Callable[[Simulator], Array]) -> float:
        """A round that the player left unfinished counts for as many steps as they played."""
        problem = self.problem
        episodes = np.arange(self.moves[-1].episode + 1)
        simulator = self._again(episodes, problem.truth.situation)
        score = 0.0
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
        """The reward of each move, had the player come to it in the same way and then chosen `arm`, if allowed."""
        episodes, steps = np.array([(move.episode, move.t) for move in moves]).T
        played = np.array([move.arm for move in self.moves])
        first = np.searchsorted([move.episode for move in self.moves], episodes)
        simulator = self._again(episodes)
        paid = np.zeros(len(moves))
        for t in range(steps.max() + 1):
            wanted = np.where(t < steps, played[first + np.minimum(t, steps)], arm)
            actions = _where_allowed(simulator, wanted)
            reward = np.where(actions == wanted, simulator.step(actions).reward, np.nan)
            paid[t == steps] = reward[t == steps]
        return paid

    def _round_instead(self, moves: list[Move], arm: int) -> Array:
        """The reward of each move's whole round of decisions, had that one alone been `arm`, if all were allowed."""
        if not moves:
            return np.zeros(0)
        turns = len(self._labels)
        episodes, steps = np.array([(move.episode, move.t) for move in moves]).T
        played = np.array([move.arm for move in self.moves])
        simulator = self._again(episodes)
        paid = np.zeros(len(moves))
        for t in range(turns):
            wanted = np.where(t == steps, arm, played[episodes * turns + t])
            actions = _where_allowed(simulator, wanted)
            paid += np.where(actions == wanted, simulator.step(actions).reward, np.nan)
        return paid


def assignments(values: Mapping[str, object]) -> str:
    """Variables and their values, on one line."""
    return ", ".join(f"{name} = {np.array2string(np.asarray(value), precision=3)}" for name, value in values.items())


def counted_rounds(rounds: int) -> str:
    """Such as "1 round" or "20 rounds"."""
    return "1 round" if rounds == 1 else f"{rounds} rounds"


def _where_allowed(simulator: Simulator, wanted: Array) -> Array:
    """These actions, and the natural one in the place of any that is ruled out."""
    mask = simulator.mask
    return wanted if mask is None else np.where(mask[np.arange(simulator.size), wanted], wanted, simulator.natural)


def _by_plan(plan: Sequence[int], simulator: Simulator) -> Array:
    return _where_allowed(simulator, np.array(plan)[simulator.t % len(plan)])


def _least_regret(gap: Array, simulator: Simulator) -> Array:
    gaps, mask = gap[simulator.situation], simulator.mask
    return np.asarray((gaps if mask is None else np.where(mask, gaps, np.inf)).argmin(axis=1))


def _debrief(game: GameSession) -> str:
    """The score beside the three optima, other play with the same noise, and the hidden causes."""
    if not game.moves:
        return "You made no choice, so there is nothing to score."
    again = f"The seed {game.seed} brings the same luck again."
    return "\n\n".join([_optima(game), _same_luck(game), _steps(game), _causes(game), again])


def _paragraph(text: str) -> str:
    return textwrap.fill(printable(text), _WIDTH, max_lines=6, placeholder=" ...")


def _optima(game: GameSession) -> str:
    problem = game.problem
    optimum = problem.optimum
    rounds = game.moves[-1].episode + 1
    said = f"You scored {number(game.score)} in {counted_rounds(rounds)}"
    if problem.sequential and problem.discount < 1:
        said += f", with each step worth {problem.discount:g} of the one before"
    said += "."
    if rounds != game.finished_rounds:
        said += " You left the last one early, and the optima are for whole rounds."
    if not problem.roles.intervene:
        ways = "following the gut", "the best policy that ignores the gut", "the best policy that uses the gut"
    else:
        ways = "setting nothing", "the best policy", "the same: there is no gut feeling"
    rows = [{"play": "you", "per round": game.score / rounds}]
    for kind, way in zip(("observational", "interventional", "counterfactual"), ways, strict=True):
        value = getattr(optimum, kind)
        if math.isfinite(value):
            rows.append({"play": f"{way} ({kind})", "per round": value})
    kind = "" if optimum.kind == "exact" else f" ({optimum.kind})"
    note = "No optimum is known."
    if len(rows) > 1:
        note = f"The optima{kind} are averages over all luck, and your score is not."
    return f"{_paragraph(said)}\n\n{to_terminal(frame(rows))}\n{_paragraph(f'{note} {optimum.note}')}"


def _same_luck(game: GameSession) -> str:
    rows = [{"play": way, "score": score} for way, score in game.same_luck().items()]
    return f"On the very same luck:\n\n{to_terminal(frame(rows))}"


def _steps(game: GameSession) -> str:
    which = f"Your last {_STEPS_REPORTED} steps" if len(game.moves) > _STEPS_REPORTED else "Step by step"
    paid = "what other choices would have paid"
    if game.problem.roles.decisions:
        paid = "what the round would have paid had you changed only that choice"
    return f"{which}, with {paid}:\n\n{to_terminal(game.table(_STEPS_REPORTED))}"


def _causes(game: GameSession) -> str:
    problem = game.problem
    scm = problem.scm
    said = f"Hidden from you: {listing(game.hidden)}." if game.hidden else "Here is the model that you played."
    names = dict.fromkeys([*problem.roles.targets, problem.roles.reward, *scm.equations])
    sources = {name: scm.equations.get(name) for name in list(names)[:_EQUATIONS_REPORTED]}
    lines = [f"{name} = {source}" for name, source in sources.items() if isinstance(source, str)]
    edges = scm.graph.statements()
    more = " ..." if len(edges) > _EDGES_REPORTED else ""
    lines.append(f"graph: {'; '.join(edges[:_EDGES_REPORTED])}{more}")
    equations = textwrap.indent("\n".join(map(_paragraph, lines)), "  ")
    return "\n".join([_paragraph(said), equations, *map(_paragraph, scm.description.splitlines()[:3])])
