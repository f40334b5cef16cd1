"""Sokoban's rules, solver and level generator. A room is a flat square of tiles, and a tile is a sum of flags."""

from typing import Any, NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import inplace_kernel, kernel
from woulda.scm_core.philox import uniform

WALL, BOX, TARGET, AGENT, UNKNOWN = 1, 2, 4, 8, 16
STEP_COST, SOLVED_BONUS = 0.1, 10
SHORTEST = 3  # moves, in a level that passes the filter
UNSOLVED = 255
_ATTEMPTS = 50_000  # at one level, before it is taken to be impossible
_STATE, _AGENT_CELL, _BOX_CELLS = 0, 1, 2  # the columns of the solver's queue


class Levels(NamedTuple):
    """A distribution of levels. `longest` bounds their shortest solutions, or is 0 to keep the unsolvable ones too."""

    size: int
    boxes: int
    walls: float
    longest: int


@inplace_kernel
def stride(size: int, move: int) -> int:
    """How far a move goes in a flat room: up, down, left, right."""
    length = size if move < 2 else 1
    return length if move % 2 else -length


@inplace_kernel
def _agent(room: Array) -> int:
    for cell in range(len(room)):
        if room[cell] & AGENT:
            return cell
    return len(room) // 2  # in a blank view


@inplace_kernel
def _move(room: Array, step: int) -> None:
    here = _agent(room)
    ahead = here + step
    if room[ahead] & WALL or (room[ahead] & BOX and room[ahead + step] & (WALL | BOX)):
        return
    if room[ahead] & BOX:
        room[ahead] -= BOX
        room[ahead + step] += BOX
    room[here] -= AGENT
    room[ahead] += AGENT


@inplace_kernel
def _loose(room: Array) -> int:
    """How many boxes are not on a target."""
    count = 0
    for cell in range(len(room)):
        count += room[cell] == BOX
    return count


@inplace_kernel
def _payment(before: int, after: int) -> float:
    bonus = SOLVED_BONUS if after == 0 else 0
    return before - after + bonus - STEP_COST


@kernel
def moved(rooms: Array, moves: Array, size: int) -> Array:
    """Each room after its move."""
    rooms = rooms.copy()
    for row in range(len(rooms)):
        _move(rooms[row], stride(size, moves[row]))
    return rooms


@kernel
def payments(before: Array, after: Array) -> Array:
    """1 for a box onto a target, -1 for one off it, a bonus for the last, and a cost for the step."""
    paid = np.empty(len(before))
    for row in range(len(paid)):
        paid[row] = _payment(_loose(before[row]), _loose(after[row]))
    return paid


@kernel
def in_sight(rooms: Array, size: int) -> Array:
    """The 3 by 3 block around each agent."""
    near = np.zeros(rooms.shape, np.bool_)
    for row in range(len(rooms)):
        here = _agent(rooms[row])
        for middle in (here - size, here, here + size):
            near[row, middle - 1 : middle + 2] = True
    return near


@inplace_kernel
def _inner(size: int, cell: int) -> int:
    return (cell // size - 1) * (size - 2) + cell % size - 1


@inplace_kernel
def _state(size: int, agent: int, boxes: Array) -> int:
    """The index of the agent's and the boxes' cells, whatever the order of the boxes."""
    index = 0
    last = 0
    for _ in range(len(boxes)):
        least = size * size
        for box in boxes:
            if box > last:
                least = min(least, box)
        index = index * (size - 2) ** 2 + _inner(size, least)
        last = least
    return index * (size - 2) ** 2 + _inner(size, agent)


@inplace_kernel
def _find(room: Array, flag: int, cells: Array) -> int:
    count = 0
    for cell in range(len(room)):
        if room[cell] & flag:
            cells[count] = cell
            count += 1
    return count


@inplace_kernel
def _box_at(boxes: Array, cell: int) -> int:
    for box in range(len(boxes)):
        if boxes[box] == cell:
            return box
    return -1


@inplace_kernel
def _visit(size: int, agent: int, boxes: Array, moves: int, distances: Array, queue: Array, count: int) -> int:
    state = _state(size, agent, boxes)
    if distances[state] != UNSOLVED:
        return count
    distances[state] = moves
    queue[count, _STATE] = state
    queue[count, _AGENT_CELL] = agent
    for box in range(len(boxes)):
        queue[count, _BOX_CELLS + box] = boxes[box]
    return count + 1


@inplace_kernel
def _solve(room: Array, size: int, longest: int, distances: Array, queue: Array, boxes: Array) -> int:
    """Fill in the moves left from each state, searching breadth first from the goal. Returns how many it reached."""
    _find(room, TARGET, boxes)
    count = 0
    done = 0
    for cell in range(len(room)):
        if not room[cell] & (WALL | TARGET):
            count = _visit(size, cell, boxes, 0, distances, queue, count)
    while done < count and distances[queue[done, _STATE]] < longest:
        moves = distances[queue[done, _STATE]] + 1
        agent = queue[done, _AGENT_CELL]
        for box in range(len(boxes)):
            boxes[box] = queue[done, _BOX_CELLS + box]
        for move in range(4):
            step = stride(size, move)
            if not room[agent - step] & WALL and _box_at(boxes, agent - step) < 0:
                count = _visit(size, agent - step, boxes, moves, distances, queue, count)
                pulled = _box_at(boxes, agent + step)
                if pulled >= 0:
                    boxes[pulled] = agent
                    count = _visit(size, agent - step, boxes, moves, distances, queue, count)
                    boxes[pulled] = agent + step
        done += 1
    return count


@inplace_kernel
def _moves_left(room: Array, size: int, distances: Array, boxes: Array) -> int:
    _find(room, BOX, boxes)
    return int(distances[_state(size, _agent(room), boxes)])


@kernel
def _workspace(size: int, boxes: int, tables: int) -> tuple[Array, Array, Array]:
    states = ((size - 2) ** 2) ** (boxes + 1) if tables else 0
    orders = 1
    for count in range(1, boxes + 1):
        orders *= count
    queue = np.empty((states // orders, _BOX_CELLS + boxes), np.int32)
    return np.full((max(tables, 1), states), UNSOLVED, np.uint8), queue, np.empty(boxes, np.int32)


@kernel
def solutions(rooms: Array, size: int, boxes: int) -> Array:
    """For each room, the moves left from every state of its agent and boxes."""
    distances, queue, cells = _workspace(size, boxes, len(rooms))
    for row in range(len(rooms)):
        if row and (rooms[row] == rooms[row - 1]).all():  # A search plays each level several times.
            distances[row] = distances[row - 1]
        else:
            _solve(rooms[row], size, UNSOLVED - 1, distances[row], queue, cells)
    return distances


@kernel
def best_moves(rooms: Array, size: int, boxes: int, distances: Array) -> Array:
    """Equal probabilities for the moves that leave the fewest to go. In a lost room that is all four."""
    probabilities = np.empty((len(rooms), 4))
    after = np.empty_like(rooms[0])
    cells = np.empty(boxes, np.int32)
    left = np.empty(4, np.int64)
    for row in range(len(rooms)):
        least = UNSOLVED
        ties = 0
        for move in range(4):
            for cell in range(len(after)):
                after[cell] = rooms[row, cell]
            _move(after, stride(size, move))
            left[move] = _moves_left(after, size, distances[row], cells)
            if left[move] < least:
                least = left[move]
                ties = 1
            elif left[move] == least:
                ties += 1
        for move in range(4):
            probabilities[row, move] = 1 / ties if left[move] == least else 0
    return probabilities


@inplace_kernel
def _propose(levels: Levels, seen: Array, key: Any, attempt: int, room: Array) -> bool:
    """Keep the seen tiles, put what is missing on unseen cells, and wall some of the rest."""
    unseen = 0
    agents = 1
    boxes = levels.boxes
    targets = levels.boxes
    for tile in seen:
        if tile < 0 or tile > UNKNOWN or tile & (tile - 1):  # No level starts with two things on one cell.
            return False
        if tile == UNKNOWN:
            unseen += 1
        elif tile == AGENT:
            agents -= 1
        elif tile == BOX:
            boxes -= 1
        elif tile == TARGET:
            targets -= 1
    if min(agents, boxes, targets, unseen - agents - boxes - targets) < 0:
        return False
    for cell in range(len(seen)):
        room[cell] = seen[cell]
        if seen[cell] == UNKNOWN:
            draw = uniform(key, attempt, cell, 0, 0) * unseen
            placed = agents + boxes + targets
            if draw < agents:
                room[cell] = AGENT
                agents -= 1
            elif draw < agents + boxes:
                room[cell] = BOX
                boxes -= 1
            elif draw < placed:
                room[cell] = TARGET
                targets -= 1
            elif draw - placed < levels.walls * (unseen - placed):
                room[cell] = WALL
            else:
                room[cell] = 0
            unseen -= 1
    return True


@inplace_kernel
def _look_back(views: Array, moves: Array, size: int, seen: Array) -> None:
    """Add to `seen` each tile as it was at the start, from the first view that shows it.

    A box is seen before it is pushed, so only the cell that it is pushed onto can have changed unseen.
    """
    for t in range(len(views)):
        for cell in range(len(seen)):
            if seen[cell] == UNKNOWN and views[t, cell] != UNKNOWN:
                seen[cell] = views[t, cell]
                if t and seen[cell] & BOX:
                    step = stride(size, moves[t - 1])
                    pushed = 0 <= cell - step < len(seen) and views[t - 1, cell - step] & BOX
                    if pushed and views[t, cell - step] & AGENT:
                        seen[cell] -= BOX


@inplace_kernel
def _steps_explained(room: Array, views: Array, moves: Array, rewards: Array, size: int) -> int:
    """Play the moves, and count the steps before the first view or reward that differs from the log."""
    for t in range(len(moves) + 1):
        if t < len(views):
            for cell in range(len(room)):
                if views[t, cell] != UNKNOWN and views[t, cell] != room[cell]:
                    return max(t - 1, 0)
        if t < len(moves):
            before = _loose(room)
            _move(room, stride(size, moves[t]))
            if not before or abs(_payment(before, _loose(room)) - rewards[t]) > 1e-6:
                return t
    return len(moves) + 1


@kernel
def draw_rooms(
    levels: Levels, tickets: Array, seen: Array, views: Array, moves: Array, rewards: Array, lengths: Array
) -> tuple[Array, int, int]:
    """One level for each ticket, from the exact posterior given its `seen` tiles and the first `lengths` of its steps.

    A proposal is kept if playing it gives the logged views and rewards, so a blocked push shows what is behind
    the box. Also returns the first row that no level explains, or -1, and the step at which they all failed.
    """
    rooms = np.empty_like(seen)
    replayed = np.empty_like(seen[0])
    distances, queue, cells = _workspace(levels.size, levels.boxes, min(levels.longest, 1))
    for row in range(len(rooms)):
        room = rooms[row]
        steps = lengths[row]
        key = np.int64(tickets[row] * 2.0**53)
        furthest = 0
        _look_back(views[row, : steps + 1], moves[row], levels.size, seen[row])
        for attempt in range(_ATTEMPTS + 1):
            if attempt == _ATTEMPTS or not _propose(levels, seen[row], key, attempt, room):
                return rooms, row, min(furthest, steps)
            for cell in range(len(room)):
                replayed[cell] = room[cell]
            explained = _steps_explained(
                replayed, views[row, : steps + 1], moves[row, :steps], rewards[row], levels.size
            )
            furthest = max(furthest, explained)
            if explained > steps and (not levels.longest or _passes(room, levels, distances[0], queue, cells)):
                break
    return rooms, -1, 0


@kernel
def _has_dead_box(room: Array, size: int) -> bool:
    """Whether some box could not reach a target even if it were alone. That saves most searches."""
    alive = np.zeros(len(room), np.bool_)
    stack = np.empty(4 * len(room), np.int32)
    count = _find(room, TARGET, stack)
    while count:
        count -= 1
        cell = stack[count]
        if alive[cell]:
            continue
        for move in range(4):
            step = stride(size, move)
            if not room[cell + step] & WALL and not room[cell + 2 * step] & WALL:
                stack[count] = cell + step
                count += 1
        alive[cell] = True
    for cell in range(len(room)):  # noqa: SIM110  # numba has no `any` of a generator
        if room[cell] & BOX and not alive[cell]:
            return True
    return False


@kernel
def _passes(room: Array, levels: Levels, distances: Array, queue: Array, cells: Array) -> bool:
    size = levels.size
    if _has_dead_box(room, size):
        return False
    reached = _solve(room, size, levels.longest, distances, queue, cells)
    moves = _moves_left(room, size, distances, cells)
    for each in range(reached):
        distances[queue[each, _STATE]] = UNSOLVED
    return SHORTEST <= moves <= levels.longest


@kernel
def recall(memory: Array, views: Array, moves: Array, t: Array, size: int) -> Array:
    """Add the views to `memory`, and return what it holds as maps centred on each agent, followed by the last move.

    The channels are unknown, floor, box and target. Boxes and targets are few, so they count three times.
    """
    side = 2 * size - 5
    inputs = np.zeros((len(views), 4 * side * side + 4), np.float32)
    for row in range(len(views)):
        known = memory[row]
        out = inputs[row]
        here = _agent(views[row])
        for cell in range(size * size):
            if t[row] == 0 or views[row, cell] != UNKNOWN:
                known[cell] = views[row, cell]
        corner = (size - 3 - here // size) * side + size - 3 - here % size
        for down in range(1, size - 1):
            for across in range(1, size - 1):
                tile = known[down * size + across]
                at = 4 * (corner + down * side + across)
                out[at] = tile == UNKNOWN
                out[at + 1] = not tile & (UNKNOWN | WALL)
                out[at + 2] = 3 if tile & BOX else 0
                out[at + 3] = 3 if tile & TARGET else 0
        if t[row] > 0:
            out[4 * side * side + moves[row]] = 1
    return inputs
