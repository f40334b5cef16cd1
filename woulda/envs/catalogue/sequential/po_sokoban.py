"""Push boxes onto targets in a room that is mostly hidden. Studies grant a model whose levels are often unsolvable.
Buesing et al. (2018), "Woulda, Coulda, Shoulda: Counterfactually-Guided Policy Search", at a size for one processor.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping

import numpy as np

from woulda._base.arrays import Array
from woulda._base.limits import MAX_TABLE_NUMBERS
from woulda.envs.catalogue.sequential import _sokoban_kernels as rules
from woulda.envs.catalogue.sequential._sokoban_kernels import AGENT, BOX, TARGET, UNKNOWN, WALL, Levels
from woulda.envs.problem import Hooks, Problem
from woulda.envs.replay.history import History
from woulda.envs.simulator import Scenario
from woulda.errors import WouldaError
from woulda.scm_core.inversion.posterior import intervals
from woulda.scm_core.model import SCM
from woulda.scm_core.noise import Noise

_STATE_NUMBERS = 4  # for each state that the solver searches: its distance, and its row in the queue
_EXPERT_STATES = 2**16  # up to which there is an expert, which holds a table of them for each row of a batch
_SYMBOLS = {0: " ", WALL: "#", BOX: "$", TARGET: ".", BOX + TARGET: "*", AGENT: "@", AGENT + TARGET: "+", UNKNOWN: "?"}
_COLOURS = {
    0: "F4F1EA", WALL: "44403C", BOX: "E69F00", TARGET: "56B4E9", BOX + TARGET: "009E73", AGENT: "D55E00",
    AGENT + TARGET: "CC79A7", UNKNOWN: "BDBDBD",
}  # fmt: skip
_PIXELS = 12  # across a tile


def build(
    size: int = 7,
    boxes: int = 1,
    masking: float = 0.9,
    horizon: int = 20,
    walls: float = 0.25,
    solvable: bool = True,
    fitted_walls: float = 0.207,
    reveal: bool = False,
) -> Problem:
    """The agent sees the 3 by 3 block around it, and each other tile with probability 1 - `masking`, afresh each step.

    An inner cell is a wall with probability `walls`. With `solvable`, a level is kept only if its shortest solution
    takes from 3 moves to 60% of the horizon. The granted model keeps every level, and its wall rate is `fitted_walls`.
    `reveal` adds the true room to the feedback, which makes an oracle of any agent that replays.
    """
    cells = (size - 2) ** 2
    if not (5 <= size <= 32 and 1 <= boxes <= cells // 4 and 5 <= horizon <= 400):
        raise WouldaError(
            "po-sokoban needs a size from 5 to 32, a box to at most 4 cells, and a horizon from 5 to 400."
        )
    if not (0 <= masking <= 1 and 0 <= walls < 1 and 0 <= fitted_walls < 1):
        raise WouldaError("masking is a probability, and walls and fitted_walls are probabilities below 1.")
    states = cells ** (boxes + 1)
    if solvable and states * _STATE_NUMBERS > MAX_TABLE_NUMBERS:
        raise WouldaError(f"{boxes} boxes in a room of size {size} are too many to solve. Set solvable = false.")
    game = _Game(Levels(size, boxes, float(walls), longest=horizon * 3 // 5 if solvable else 0), masking)
    mask = f"bernoulli(masking, shape=[{size}, {size}])"
    scm = SCM(
        name="po-sokoban",
        constants={"masking": masking},
        noise={"mask": mask},
        values={"move": ["up", "down", "left", "right"]},
        hidden=["room", "direction"],
        initial={"ticket": "uniform(0, 1)", "room": game.level, "mask": mask, "view": game.view},
        equations={
            "move": "categorical([0.25, 0.25, 0.25, 0.25])",
            "direction": "[0, 1, 2, 3][move]",
            "room": game.room,
            "view": game.view,
            "reward": game.reward,
            "solved": "reward > 1",
            **({"true_room": "prev(room)"} if reveal else {}),
        },
    )
    mistaken = functools.partial(build, size, boxes, masking, horizon, fitted_walls, False, fitted_walls, reveal)
    hooks = Hooks(
        text=_text,
        picture=_picture,
        expert=game.expert if states <= _EXPERT_STATES else None,
        posterior=game.posterior,
        features=game.features,
        model=mistaken,
    )
    roles = {"action": "move", "reward": "reward", "terminal": "solved", "success": "solved", "horizon": horizon}
    return Problem(scm, hooks=hooks, observe="prev(view)", feedback=["true_room"] if reveal else [], **roles)


@dataclasses.dataclass(frozen=True)
class _Game:
    """The equations and the hooks, for one distribution of levels.

    The qualified names of its methods are part of the problem's fingerprint, which stored results hold.
    """

    levels: Levels
    masking: float

    def level(self, ticket: Array) -> Array:
        rows = len(ticket)
        rooms, failed, _ = rules.draw_rooms(
            self.levels,
            np.array(ticket),
            self._border(rows),
            views=np.zeros((rows, 0, self.levels.size**2), np.int8),
            moves=np.zeros((rows, 0), np.int32),
            rewards=np.zeros((rows, 0)),
            lengths=np.zeros(rows, int),
        )
        if failed >= 0:
            raise WouldaError("hardly any level is solvable. Use fewer walls or boxes, or a longer horizon")
        return self._square(rooms)

    def room(self, prev_room: Array, direction: Array) -> Array:
        return self._square(rules.moved(_flat(prev_room), np.array(direction), self.levels.size))

    def view(self, room: Array, mask: Array) -> Array:
        near = self._square(rules.in_sight(_flat(room), self.levels.size))
        return np.where(mask > near, np.int8(UNKNOWN), room)

    def reward(self, prev_room: Array, room: Array) -> Array:
        return rules.payments(_flat(prev_room), _flat(room))

    def expert(self, first: Mapping[str, Array]) -> Callable[[Mapping[str, Array]], Array]:
        size = self.levels.size
        boxes = self.levels.boxes
        distances = rules.solutions(_flat(first["room"]), size, boxes)
        return lambda now: rules.best_moves(_flat(now["room"]), size, boxes, distances)

    def features(self, rows: int) -> Callable[[Array, Array, Array], Array]:
        memory = np.full((rows, self.levels.size**2), UNKNOWN, np.int8)
        return functools.partial(_recall, memory, self.levels.size)

    def posterior(self, history: History, noise: Noise) -> Scenario:
        """The level, given the views, moves and rewards; the masks, given which tiles showed; and the intents."""
        count = len(history)
        steps = int(history.lengths.max())
        at = (history.episode, history.t)
        views, shown = self._views(history)
        moves = np.zeros((count, steps), np.int32)
        rewards = np.zeros((count, steps))
        moves[at] = history.action
        rewards[at] = history.seen["reward"]
        seen = self._border(count)
        if "true_room" in history.seen and history.lengths.all():
            seen = _flat(history.seen["true_room"][history.starts])
        tickets = np.array(noise("ticket", "uniform", ()))
        rooms, failed, step = rules.draw_rooms(self.levels, tickets, seen, views, moves, rewards, history.lengths)
        if failed >= 0:
            raise history.impossible(failed, step)
        start = {"room": self._square(rooms), "view": self._square(views[:, 0])}
        if not steps:
            return Scenario(start=start)
        later = shown[:, 1:]
        hidden = views[:, 1:] == UNKNOWN
        masks = noise("mask", "uniform", hidden.shape[1:])
        low, high = intervals("bernoulli", np.array([1 - self.masking, self.masking]))
        told = later[..., None].repeat(hidden.shape[2], axis=2)
        told[later] = ~rules.in_sight(views[:, 1:][later], self.levels.size)
        outcome = hidden.astype(int)
        masks = np.where(told, low[outcome] + (high - low)[outcome] * masks, masks)
        intents = np.full(moves.shape, -1)
        intents[at] = history.intents
        move_noise = np.where(intents >= 0, (intents + noise("move", "uniform", (steps,))) / 4, np.nan)
        return Scenario({"mask#0": self._square(masks), "move#0": move_noise}, start)

    def _views(self, history: History) -> tuple[Array, Array]:
        """Each episode's views in order, and which of them were logged."""
        views = np.full((len(history), history.lengths.max() + 1, self.levels.size**2), UNKNOWN, np.int8)
        shown = np.zeros(views.shape[:2], bool)
        places = [(history.episode, history.t), (np.arange(len(history)), history.lengths)]
        for at, seen in zip(places, (history.seen, history.last), strict=True):
            if "prev(view)" in seen and len(at[0]):
                views[at] = _flat(seen["prev(view)"])
                shown[at] = True
        inside = self._border(1)[0] == UNKNOWN
        agents = (views & AGENT > 0) & (views < UNKNOWN)
        wrong = shown & ((agents.sum(axis=2) != 1) | (agents & ~inside).any(axis=2))
        if wrong.any():
            episode, step = np.argwhere(wrong)[0]
            raise history.impossible(episode, step, "a view shows one agent, inside the walls")
        return views, shown

    def _border(self, rows: int) -> Array:
        tiles = np.full((rows, self.levels.size, self.levels.size), WALL, np.int8)
        tiles[:, 1:-1, 1:-1] = UNKNOWN
        return tiles.reshape(rows, -1)

    def _square(self, flat: Array) -> Array:
        return flat.reshape(*flat.shape[:-1], self.levels.size, self.levels.size)


def _recall(memory: Array, size: int, obs: Array, move: Array, t: Array) -> Array:
    return np.asarray(rules.recall(memory, _flat(obs), move.astype(np.int32), t.astype(np.int32), size))


def _flat(rooms: Array) -> Array:
    """A writable copy, in the one type for which the kernels are compiled."""
    return np.array(rooms, np.int8, order="C").reshape(len(rooms), -1)


def _text(values: Mapping[str, Array]) -> str:
    """The room, if it is given, and beside it what the agent sees."""
    rooms = [values[name].astype(int).tolist() for name in ("prev(room)", "prev(view)") if name in values]
    lines = zip(*rooms, strict=True)
    return "\n".join("  ".join("".join(_SYMBOLS[tile] for tile in row) for row in line) for line in lines)


def _picture(values: Mapping[str, Array]) -> Array:
    """The room, with the tiles that the agent cannot see faded."""
    palette = np.zeros((UNKNOWN + 1, 3))
    for tile, colour in _COLOURS.items():
        palette[tile] = list(bytes.fromhex(colour))
    colours = 0.55 * palette[values["prev(room)"]] + 0.45 * palette[values["prev(view)"]]
    return np.asarray(colours.repeat(_PIXELS, axis=0).repeat(_PIXELS, axis=1), np.uint8)
