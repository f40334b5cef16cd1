from collections import deque
from dataclasses import replace

import gymnasium
import numpy as np
import pytest

import woulda
from woulda import Problem, WouldaError
from woulda.envs.catalogue.sequential._sokoban_kernels import AGENT, BOX, TARGET, UNKNOWN, WALL
from woulda.envs.replay.history import History
from woulda.envs.rollout import rollout
from woulda.envs.scenarios import AsLogged, abduct, again
from woulda.envs.simulator import Options, Scenario

MOVES = [(-1, 0), (1, 0), (0, -1), (0, 1)]


def cells(room, flag):
    return frozenset(map(tuple, np.argwhere(room & flag).tolist()))


def shortest(room):
    """The length of a shortest solution, by plain search forwards."""
    walls, targets, start = cells(room, WALL), cells(room, TARGET), (*cells(room, AGENT), cells(room, BOX))
    queue, depth = deque([start]), {start: 0}
    while queue:
        (row, column), boxes = state = queue.popleft()
        if boxes == targets:
            return depth[state]
        for down, across in MOVES:
            ahead, beyond = (row + down, column + across), (row + 2 * down, column + 2 * across)
            if ahead not in walls and not (ahead in boxes and beyond in walls | boxes):
                moved = ahead, boxes - {ahead} | {beyond} if ahead in boxes else boxes
                if moved not in depth:
                    depth[moved] = depth[state] + 1
                    queue.append(moved)
    return None


def history(problem, count, policy="uniform"):
    return History.of(problem, rollout(problem, policy, range(count), 0))


@pytest.mark.parametrize("boxes", [1, 2])
def test_levels_pass_the_filter_and_the_expert_takes_a_shortest_way(boxes):
    problem = Problem.load("po-sokoban", boxes=boxes)
    simulator = problem.simulate(range(25), 0, Options(record=("prev(room)",)))
    lengths = np.array([shortest(room) for room in simulator.peek("prev(room)")])
    assert 3 <= lengths.min() < lengths.max() <= 12
    expert, returns = problem.hooks.expert({"room": simulator.peek("prev(room)")}), np.zeros(25)
    for t in range(12):
        step = simulator.step(expert({"room": simulator.peek("prev(room)")}).argmax(axis=1))
        assert np.array_equal(step.terminated[t < lengths], lengths[t < lengths] == t + 1)
        returns += step.reward * (t < lengths)
    np.testing.assert_allclose(returns, 10 + boxes - 0.1 * lengths)


def test_the_granted_model_has_mostly_unsolvable_levels():
    model = Problem.load("po-sokoban").granted_model
    rooms = model.simulate(range(300), 0, Options(record=("prev(room)",))).peek("prev(room)")
    assert np.mean([shortest(room) is not None for room in rooms]) == pytest.approx(0.273, abs=0.07)
    assert (rooms[:, 1:-1, 1:-1] == WALL).sum() / (300 * 22) == pytest.approx(0.207, abs=0.015)


@pytest.mark.parametrize(
    ("parameters", "count"),
    [({}, 300), ({"boxes": 2}, 50), ({"size": 10, "boxes": 3, "horizon": 50, "solvable": False}, 20)],
)
def test_replay_reproduces_every_view_and_reward(parameters, count):
    problem = Problem.load("po-sokoban", **parameters)
    for model, logger in ((problem, "natural"), (problem.granted_model, "uniform")):
        seen, runs = history(problem, count, logger), range(count)
        found = History.of(model, again(model, abduct(model, seen, runs, 1), AsLogged(seen), runs, 1))
        assert np.array_equal(found.action, seen.action)
        assert all(np.array_equal(found.seen[name], seen.seen[name]) for name in seen.seen)
        assert np.array_equal(found.last["prev(view)"], seen.last["prev(view)"])


def test_a_blocked_push_shows_the_wall_behind_the_box():
    problem = Problem.load("po-sokoban", masking=1.0, solvable=False)
    room = np.pad(np.zeros((5, 5), np.int8), 1, constant_values=WALL)
    room[3, 1:4], room[5, 5] = [AGENT, BOX, WALL], TARGET
    view = np.full((7, 7), UNKNOWN, np.int8)
    view[2:5, :3] = room[2:5, :3]
    start = Scenario(start={"room": room[None], "view": view[None]})
    pushing = History.of(problem, rollout(problem, lambda obs, intent, t: 0 * t + 3, [0], 0, Options(scenario=start)))
    pushing, runs = pushing.take(np.zeros(500, int)), range(500)
    assert (abduct(problem, pushing, runs, 0).start["room"][:, 3, 3] == WALL).all()
    unpushed = abduct(problem, pushing.head(0), runs, 0).start["room"]
    assert (unpushed[:, 3, 3] == WALL).mean() == pytest.approx(0.25 * 18 / 19, abs=0.06)


def test_replay_is_unbiased_when_the_model_is_right():
    problem = Problem.load("po-sokoban", size=5, solvable=False, horizon=8)
    truth = rollout(problem, lambda obs, intent, t: t // 2, range(20_000), 7).returns(1)
    found = woulda.replay(problem, history(problem, 20_000), lambda obs, intent, t: t // 2, seed=0)
    assert abs(found.value - truth.mean()) < 4 * 2**0.5 * found.stderr


def test_only_the_revealing_variant_gives_the_true_level():
    for reveal in (True, False):
        problem = Problem.load("po-sokoban", reveal=reveal, horizon=5)
        played = rollout(problem, "uniform", range(50), 0, Options(record=("prev(room)",)))
        drawn = abduct(problem.granted_model, History.of(problem, played), range(50), 0).start["room"]
        assert np.array_equal(drawn, played.recorded["prev(room)"][played.steps.t == 0]) == reveal


def test_an_impossible_episode_is_named_with_its_step():
    problem = Problem.load("po-sokoban").granted_model
    seen = history(problem, 4)
    rewards = seen.seen["reward"].copy()
    rewards[seen.starts[2] + 3] = 5
    with pytest.raises(WouldaError, match="episode 2 impossible at step 3"):
        woulda.replay(problem, replace(seen, seen=seen.seen | {"reward": rewards}))
    for tiles in (0, AGENT, 3):
        with pytest.raises(WouldaError, match="episode 0 impossible at step 0"):
            woulda.replay(problem, replace(seen, seen=seen.seen | {"prev(view)": 0 * seen.seen["prev(view)"] + tiles}))


def test_features_remember_an_episode_and_forget_it_at_the_next():
    problem = Problem.load("po-sokoban")
    simulator, read, move = problem.simulate(range(40), 0), problem.hooks.features(40), np.zeros(40, int)
    unknown = np.full(40, 25)
    for _ in range(30):
        maps = read(simulator.obs, move, simulator.t)[:, :-4].reshape(40, 81, 4)
        fresh = (simulator.obs.reshape(40, 7, 7)[:, 1:-1, 1:-1] == UNKNOWN).sum(axis=(1, 2))
        now = maps[..., 0].sum(axis=1)
        assert np.where(simulator.t == 0, now == fresh, now <= np.minimum(unknown, fresh)).all()
        assert (maps[:, 40, 1] == 1).all()
        unknown, move = now, simulator.step(simulator.natural).action


def test_it_renders():
    for mode, check in (
        ("ansi", lambda text: text.count("@") == 2),
        ("rgb_array", lambda rgb: rgb.shape == (84, 84, 3)),
    ):
        env = gymnasium.make("woulda:woulda/PoSokoban-v0", render_mode=mode)
        env.reset(seed=0)
        assert check(env.render())


@pytest.mark.parametrize("parameters", [{"size": 3}, {"boxes": 0}, {"masking": 2.0}, {"size": 12, "boxes": 4}])
def test_bad_parameters_are_refused(parameters):
    with pytest.raises(WouldaError):
        Problem.load("po-sokoban", **parameters)
