"""Source problems that are played before the target, and what they may edit."""

import itertools
import math

import numpy as np
import pytest

import woulda
from woulda import SCM, Problem, WouldaError
from woulda.agents.registry import AgentSpec
from woulda.experiments.play import Setting, play
from woulda.experiments.play.curriculum import SourceTask
from woulda.experiments.play.match import Match
from woulda.experiments.studies.curriculum import study

CORRIDOR = Problem.load("corridor")
ANYWHERE = {"problem": {"anywhere": True}, "steps": 60}


def bandit(means, reward="bernoulli(means[X])", **roles):
    scm = SCM(constants={"means": means}, equations={"X": "bernoulli(0.5)", "Y": reward})
    return Problem(scm, action="X", reward="Y", **roles)


class Recorder:
    def __init__(self, briefing, rng):
        self.briefing, self.steps = briefing, []

    def act(self, obs, intent):
        return 0

    def update(self, step):
        self.steps.append(step)


def test_sources_come_in_order_and_only_the_target_is_scored():
    curriculum = [{"problem": bandit([1, 0]), "steps": 3}, {"problem": bandit([0, 0]), "steps": 2}]
    agent = woulda.train(bandit([1, 1]), Recorder, 4, curriculum=curriculum)
    assert [step.reward for step in agent.steps] == [1, 1, 1, 0, 0, 1, 1, 1, 1]
    assert agent.briefing.steps == 9
    results = woulda.run(bandit([0, 1]), Recorder, 2, 4, curriculum=curriculum)
    assert [results.mean("Recorder", metric) for metric in ("reward", "interventional_regret")] == [0, 4]
    assert "curriculum of 5 steps" in str(results)


def test_a_source_ends_with_an_episode():
    steps = woulda.train(CORRIDOR, Recorder, 2, curriculum=[{"problem": "corridor", "steps": 3}]).steps
    assert [(step.t, step.truncated) for step in steps] == [(0, False), (1, False), (2, True), (0, False), (1, False)]
    steps = woulda.train("brake-light", Recorder, 1, curriculum=[{"problem": "brake-light", "steps": 3}]).steps
    assert [step.t for step in steps] == [*range(20), 0]


def test_the_targets_noise_is_the_same_with_a_curriculum_and_the_sources_have_their_own():
    coin = bandit([0.5, 0.5])
    alone, taught = (
        [step.reward for step in woulda.train(coin, Recorder, 40, curriculum=curriculum).steps]
        for curriculum in (None, [{"problem": coin, "steps": 40}] * 2)
    )
    assert alone == taught[80:] != taught[40:80] != taught[:40] != alone


@pytest.mark.parametrize(("delay", "batch"), [(0, 1), (7, 3)])
def test_the_fused_loop_plays_as_single_steps_do_and_in_any_batch(delay, batch):
    sources = tuple(SourceTask(CORRIDOR.with_parameters(anywhere=True, always_lit=lit), 131) for lit in (True, False))
    agent = AgentSpec.parse({"name": "q-learning", "stationary": True, "discount": 0.9})
    setting = Setting(CORRIDOR, agent, 150, delay=delay, batch=batch, curriculum=sources)
    fused, stepped = Match(setting, range(6)), Match(setting, range(6))
    fused.finish()
    stepped.drive()
    assert fused.player.agent.state.q.any()
    assert np.array_equal(fused.player.agent.state.q, stepped.player.agent.state.q)
    for name, curve in stepped.curves().items():
        np.testing.assert_allclose(fused.curves()[name], curve, err_msg=name)
    together, alone = (play(setting, runs).finals for runs in (range(6), range(5, 6)))
    assert {name: values[5] for name, values in together.items()} == {name: own[0] for name, own in alone.items()}


def test_only_the_aligned_curriculum_teaches_the_corridor():
    summary = study(runs=30, steps=8000, seed=1, jobs=1)["summary"].filter(agent="q-learning")
    earned = dict(summary["curriculum", "final_return"].rows())
    assert earned["aligned"] > 9 > 3 > earned["none"] > earned["misaligned"]


def test_a_folder_knows_its_curriculum(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = woulda.run("corridor", "q-learning", 2, 30, curriculum=[ANYWHERE], out="out")
    assert woulda.load("out").trace("q-learning", 1).equals(first.trace("q-learning", 1))
    with pytest.raises(WouldaError, match="curriculum"):
        woulda.run("corridor", "q-learning", 2, 30, curriculum=[ANYWHERE | {"steps": 61}], out="out")
    (tmp_path / "race.toml").write_text('problem = "corridor"\nagents = ["q-learning"]\nruns = 2\nsteps = 0')
    assert "curriculum of 12 steps" in cli("run", "race.toml", *["--curriculum", "corridor=6"] * 2).out
    assert "PROBLEM=STEPS" in cli("run", "race.toml", "--curriculum", "corridor").err


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("easy.toml", "source 1: write"),
        ({"problem": bandit([0, 1])}, "steps"),
        ({"problem": bandit([0, 1]), "steps": 0}, "steps"),
        ({"problem": {"mean": 1}, "steps": 5}, "source 1: .*mean"),
        ({"problem": "corridor", "steps": 5}, "in its actions"),
        ({"problem": bandit([0, 2], "means[X]"), "steps": 5}, "outside the target's range"),
        ({"problem": bandit([0, 0.5], "means[X]"), "steps": 5}, "only 0 or 1"),
        ({"problem": bandit([0, 1], drift={"every": 3, "means": [[0, 1], [1, 0]]}), "steps": 5}, "drifts"),
        ({"problem": bandit([0, 1], intent=False), "steps": 5}, "which the source .* hides"),
    ],
)
def test_a_source_that_does_not_fit_is_refused(entry, message):
    with pytest.raises(WouldaError, match=message):
        woulda.run(bandit([0.2, 0.8]), {"name": "thompson", "intent": True}, curriculum=[entry])


def test_an_agent_that_is_given_the_targets_laws_takes_no_curriculum():
    with pytest.raises(WouldaError, match="cannot follow a curriculum"):
        woulda.run("email", "c-ucb", curriculum=[{"problem": "email", "steps": 5}])


def test_the_start_is_editable_and_the_lamp_is_not():
    assert CORRIDOR.editable() == ("initial cell",)
    best = CORRIDOR.optimum.interventional
    for edit, keeps in [({"anywhere": True}, True), ({"always_lit": True}, False)]:
        assert (CORRIDOR.value(CORRIDOR.with_parameters(**edit).optimum.policy) == pytest.approx(best)) is keeps


def test_what_is_editable_depends_on_what_the_agent_sees():
    noise = dict.fromkeys(["U", "slip"], "bernoulli(0.2)")
    scm = SCM(noise=noise, equations={"C": "bernoulli(0.5)", "X": "U ^ slip", "Y": "X ^ C ^ U"})
    seeing, blind = (Problem(scm, action="X", reward="Y", observe=seen) for seen in (["C"], []))
    assert [seeing.editable(), blind.editable(), seeing.editable(intent=True)] == [("slip", "C"), ("slip",), ("C",)]
    with pytest.raises(WouldaError, match="decisions yourself"):
        Problem.load("pomis-1").editable()


def test_an_environment_of_another_size_is_told_both_spaces():
    with pytest.raises(WouldaError, match=r"Discrete\(64\) and not Discrete\(16\). Choose options"):
        woulda.run("FrozenLake-v1", "random", curriculum=[{"problem": {"map_name": "8x8"}, "steps": 5}])


def best_rules(parents, laws, ends):
    """By brute force, the best action at each of three steps, for each value of prev(s) and C."""
    names = list(parents)
    values, rules = np.zeros(2), []
    for _ in range(3):
        worth = np.zeros((2, 2, 2))  # [prev(s), C, X], times the probability of C
        for point in itertools.product([0, 1], repeat=len(names) + 1):
            now = dict(zip(["prev(s)", "X", *names[:-1]], point, strict=True))
            *ones, paid = (laws[name][tuple(now[each] for each in parents[name])] for name in names)
            chance = math.prod(one if now[name] else 1 - one for name, one in zip(names[:-1], ones, strict=True))
            worth[now["prev(s)"], now["C"], now["X"]] += chance * (paid + values[now["s"]] * (not (ends and now["T"])))
        values = worth.max(axis=2).sum(axis=1)
        rules.append((worth[..., 1] > worth[..., 0] + 1e-12).tolist())
    return rules


@pytest.mark.parametrize("carries", [False, True])
def test_no_edit_of_what_is_editable_changes_the_best_rules(carries):
    rng, edits = np.random.default_rng(0), 0
    for number in range(40):
        causes, parents = ["prev(s)"] * carries, {}
        for name in ["C", "H", "s", "T", "Y"]:
            parents[name] = [each for each in causes if rng.random() < 0.45 or (each, name) == ("X", "Y")]
            causes += [name, "X"] if name == "H" else [name]
        equations = {name: f"bernoulli(0.1 * ({' + '.join(['1', *each])}))" for name, each in parents.items()}
        scm = SCM(equations=equations | {"X": "bernoulli(0.5)"}, initial={"s": "0"} if carries else {})
        ends = number % 4 > 0
        roles = {"observe": ["C", *["prev(s)"] * carries], "terminal": "T" if ends else None, "horizon": 3}
        laws = {name: rng.uniform(0.01, 0.99, [2] * len(each)) for name, each in parents.items()}
        best = best_rules(parents, laws, ends)
        for name in parents.keys() & Problem(scm, action="X", reward="Y", **roles).editable():
            edits += 1
            for level in (0.001, 0.999):
                assert best_rules(parents, laws | {name: np.full_like(laws[name], level)}, ends) == best
    assert edits > 20
