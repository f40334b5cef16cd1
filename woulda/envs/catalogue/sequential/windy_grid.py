"""A walk past lava in a wind that agents cannot see. The natural walker feels it, so its logs make lava look safe.
After Li, Zhang and Bareinboim (2025), "Automatic Reward Shaping from Confounded Offline Data".
"""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from woulda._base.arrays import Array
from woulda._base.limits import MAX_COMBINATIONS
from woulda.envs.problem import Hooks, Problem
from woulda.errors import WouldaError
from woulda.scm_core.model import SCM

MAP = """
SLLLLL.
.......
.LLLLL.
.LLLLL.
.LLLLL.
.LLLLL.
......G
"""

_COLOURS = {".": (240, 240, 235), "S": (240, 240, 235), "#": (70, 70, 80), "L": (213, 94, 0), "G": (0, 158, 115)}
_WINDS = ("to the east", "to the south", "to the west", "to the north", "calm")
_STEPS = np.array([(0, 1), (1, 0), (0, -1), (-1, 0), (0, 0)])  # (row, column) of each move, and of each wind
_CELL_COMBINATIONS = 100  # that a cell counts as: its 25 pairs of a wind and a move, in each of four tables
_TILE = 32  # pixels


def build(
    map: str = MAP,
    winds: Sequence[float] = (0.0, 0.7, 0.0, 0.0, 0.3),
    lava: float = 1.0,
    strength: float = 1.0,
) -> Problem:
    """`map` has a line for each row: `S` start, `G` goal, `L` lava, `#` wall, `.` floor.

    `winds` gives the probabilities of a wind towards the east, south, west and north, and of calm. A head
    wind cancels a move, and any other carries the walker one cell further. A step costs 0.1, and lava a further `lava`.
    With probability `strength`, the natural move is a random one of those that are safe in the present wind.
    """
    grid = _read_map(map)
    if not isinstance(winds, list | tuple | np.ndarray) or len(winds) != len(_WINDS):
        raise WouldaError(f"winds lists five probabilities, of east, south, west, north and calm, not {winds!r:.60}.")
    tiles = grid.ravel()
    lands = _landings(grid)
    safe = tiles[lands] != "L"
    safe[tiles == "L"] = True
    scm = SCM(
        name="windy-grid",
        constants={
            "winds": winds,
            "lava": lava,
            "strength": strength,
            "starts": (tiles == "S") / (tiles == "S").sum(),
            "lands": lands,
            "safe": safe / safe.sum(axis=2, keepdims=True),
            "is_lava": tiles == "L",
            "is_goal": tiles == "G",
        },
        values={"cell": list(range(grid.size)), "move": ["east", "south", "west", "north", "stay"]},
        noise={"wind": "categorical(winds)"},
        initial={"cell": "categorical(starts)"},
        equations={
            "move": "categorical(strength * safe[prev(cell)][wind] + (1 - strength) / 5)",
            "cell": "lands[prev(cell)][wind][move]",
            "arrived": "is_goal[cell]",
            "over": "arrived or is_lava[cell]",
            "reward": "-0.1 - lava * is_lava[cell]",
        },
    )
    hooks = Hooks(text=functools.partial(_text, grid), picture=functools.partial(_picture, grid))
    roles = {"observe": ["prev(cell)"], "terminal": "over", "success": "arrived", "time_limit": max(200, grid.size)}
    return Problem(scm, hooks=hooks, action="move", reward="reward", **roles)


def _read_map(text: str) -> Array:
    rows = ["".join(line.split()) for line in text.splitlines() if line.strip()]
    most = MAX_COMBINATIONS // _CELL_COMBINATIONS
    if sum(len(row) for row in rows) > most:
        raise WouldaError(f"A map can have at most {most:,} cells. Draw a smaller one.")
    for number, row in enumerate(rows, 1):
        unknown = sorted(set(row) - set(_COLOURS))
        if unknown:
            raise WouldaError(f"Row {number} of the map holds {unknown[0]!r}. Use only S, G, L, # and the full stop.")
        if len(row) != len(rows[0]):
            raise WouldaError(f"Row {number} of the map has {len(row)} cells, not {len(rows[0])}. Fill it out with #.")
    if not {"S", "G"} <= set("".join(rows)):
        raise WouldaError("The map needs a start and a goal. Mark them with S and G.")
    return np.array([list(row) for row in rows])


def _landings(grid: Array) -> Array:
    """Where the walker ends up, as `[cell, wind, move]`. Walls and edges block, and lava and the goal hold."""
    cells = np.arange(grid.size)[:, None]
    tiles = grid.reshape(-1, 1)
    row = cells // grid.shape[1] + _STEPS[:, 0]
    column = cells % grid.shape[1] + _STEPS[:, 1]
    free = (np.pad(grid, 1, constant_values="#")[row + 1, column + 1] != "#") & ~np.isin(tiles, ["L", "G"])
    beside = np.where(free, row * grid.shape[1] + column, cells)
    stays = ~_STEPS.any(axis=1) | (_STEPS @ _STEPS.T < 0)
    return np.where(stays, cells[..., None], beside[beside].transpose(0, 2, 1))


def _text(grid: Array, variables: Mapping[str, Array]) -> str:
    shown = grid.copy()
    shown.flat[variables["prev(cell)"]] = "@"
    lines = ["".join(row) for row in shown]
    if "wind" in variables:
        lines.append(f"wind (hidden): {_WINDS[variables['wind']]}")
    return "\n".join(lines)


def _picture(grid: Array, variables: Mapping[str, Array]) -> Array:
    """The walker is a disc, with a line towards where the wind blows."""
    colours = np.array([[_COLOURS[tile] for tile in row] for row in grid], np.uint8)
    image = colours.repeat(_TILE, axis=0).repeat(_TILE, axis=1)
    image[::_TILE] = image[:, ::_TILE] = 200
    row, column = divmod(int(variables["prev(cell)"]), grid.shape[1])
    tile = image[row * _TILE : (row + 1) * _TILE, column * _TILE : (column + 1) * _TILE]
    offset = np.indices((_TILE, _TILE)).transpose(1, 2, 0) - (_TILE - 1) / 2
    along = offset @ _STEPS[variables["wind"]]
    distance = np.hypot(offset[..., 0], offset[..., 1])
    tile[distance < 0.3 * _TILE] = (0, 114, 178)
    tile[(along > 0) & (distance**2 - along**2 < 4)] = (20, 20, 20)
    return image
