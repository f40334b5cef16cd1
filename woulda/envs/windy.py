"""A MiniGrid and a MuJoCo task in hidden wind, with demonstrators that feel it. They need the `environments` extra."""

import functools
import math
from collections import deque
from typing import Any, TypeAlias

import gymnasium
import numpy as np

from woulda._base.arrays import Array
from woulda.envs.confounding import confound
from woulda.envs.external import Env
from woulda.errors import WouldaError, import_extra

_LEFT, _RIGHT, _FORWARD, _WAIT = 0, 1, 2, 6  # MiniGrid's actions
_CALM = 4  # The other winds are MiniGrid's directions: east, south, west and north.
_GAINS = np.array([0.5, 6.0, 0.8, 1.0])  # on the cart's place, the pole's angle, and the speed of each
_GEAR = 100.0  # newtons, for an action of 1

Ways: TypeAlias = dict[tuple[int, int], list[int]]  # for each cell, the directions in which a shortest way leaves it


def minigrid(task: str = "MiniGrid-LavaGapS7-v0", gusts: float = 0.4, **options: Any) -> Env:
    """A MiniGrid `task` with no doors, where a gust turns a walker to face its way, just as it steps forward.

    A share `gusts` of the steps has one. The demonstrator takes the shortest way, and waits out those that lead off it.
    """
    import_extra("minigrid", "environments", "The windy MiniGrid")
    if not (isinstance(gusts, int | float) and 0 <= gusts <= 1):
        raise WouldaError(f"gusts is a share of the steps, from 0 to 1, not {gusts!r:.60}.")
    wind = f"categorical({[gusts / 4] * 4 + [1 - gusts]})"
    grid = gymnasium.make(task, **options).unwrapped
    if _WAIT not in grid.action_space:
        raise WouldaError(f"The demonstrator cannot wait in {task!r}. Give a task such as MiniGrid-LavaGapS7-v0.")
    return confound(grid, {"wind": wind}, physics=_turn, demonstrator=_walk)


def inverted_pendulum(gust: float = 60.0, breeze: float = 40.0, **options: Any) -> Env:
    """MuJoCo's pole on a cart, which wind pushes: a `breeze` for each episode, and a `gust` for each step.

    Both are standard deviations, in newtons. The demonstrator is a linear controller that also cancels the wind.
    """
    import_extra("mujoco", "environments", "The windy inverted pendulum")
    for name, force in (("gust", gust), ("breeze", breeze)):
        if not (isinstance(force, int | float) and 0 <= force < math.inf):
            raise WouldaError(f"{name} is a standard deviation in newtons, 0 or more, not {force!r:.60}.")
    return confound(
        gymnasium.make("InvertedPendulum-v5", **options).unwrapped,
        {"wind": f"breeze + normal(0, {gust})"},
        per_episode={"breeze": f"normal(0, {breeze})"},
        physics=_push,
        demonstrator=_balance,
    )


def _turn(env: Any, action: int, wind: int) -> None:
    if action == _FORWARD and wind != _CALM:
        env.agent_dir = wind


def _walk(env: Any, wind: int) -> int:
    x, y = env.agent_pos
    ways = _ways_in(tuple(env.grid.grid), env.width).get((x, y))
    if ways is None:  # It has arrived, or fallen.
        return _WAIT
    if env.agent_dir in ways:
        return _FORWARD if wind == _CALM or wind in ways else _WAIT
    return _RIGHT if (env.agent_dir + 1) % 4 in ways else _LEFT


@functools.lru_cache(maxsize=256)
def _ways_in(cells: tuple[Any, ...], width: int) -> Ways:
    """A grid has new objects in each episode, but few layouts."""
    return _ways_to_goal(tuple(cell.type if cell else "floor" for cell in cells), width)


@functools.lru_cache(maxsize=256)
def _ways_to_goal(kinds: tuple[str, ...], width: int) -> Ways:
    """A breadth-first search from the goal. Walls surround the grid."""
    if "goal" not in kinds or "door" in kinds:
        raise WouldaError(
            "The demonstrator needs a goal, and opens no doors. Give a task such as MiniGrid-LavaGapS7-v0."
        )
    distance = {kinds.index("goal"): 0}
    ways: Ways = {}
    queue = deque(distance)
    while queue:
        cell = queue.popleft()
        for direction, shift in enumerate((1, width, -1, -width)):
            source = cell - shift
            if kinds[source] == "floor" and source not in distance:
                distance[source] = distance[cell] + 1
                queue.append(source)
            if distance.get(source) == distance[cell] + 1:
                ways.setdefault((source % width, source // width), []).append(direction)
    return ways


def _push(env: Any, wind: float) -> None:
    env.data.qfrc_applied[0] = wind


def _balance(obs: Array, wind: float) -> float:
    return float(_GAINS @ obs) - wind / _GEAR
