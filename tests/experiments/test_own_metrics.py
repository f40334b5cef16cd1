"""Functions of a step, numbers that agents report, evaluations in mid-run, TensorBoard, and seeding torch."""

import random
from pathlib import Path

import numpy as np
import pytest

import woulda
from woulda import WouldaError


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def curve(results, metric, run=0):
    rows = results.curves(per_run=True).filter(metric=metric, run=run)
    return dict(zip(rows["step"], rows["value"], strict=True))


def obeys(step):
    return step.action == step.intent


def all_obey(step):
    return step.action == step.intent


all_obey.batched = True


def test_a_function_of_a_step_is_averaged_and_changes_no_other_score():
    metrics = {"obeys": obeys, "batched": all_obey, "paid": lambda step: step.reward if obeys(step) else None}
    results = woulda.run("greedy-casino", "thompson", runs=3, steps=60, metrics=metrics, out="out")
    trace = results.trace("thompson", 2)
    obeyed = (trace["action"] == trace["natural_action"]).to_numpy()
    assert list(curve(woulda.load("out"), "obeys", 2).values()) == pytest.approx(obeyed.cumsum() / np.arange(1, 61))
    assert curve(results, "batched", 2) == curve(results, "obeys", 2)
    assert curve(results, "paid", 2)[60] == pytest.approx(trace["reward"].to_numpy()[obeyed].mean())
    plain = woulda.run("greedy-casino", "thompson", runs=3, steps=60).per_run()
    assert results.per_run().head(len(plain)).equals(plain)
    assert woulda.load("out").table().columns[-4:] == [*metrics, "given"]
    with pytest.raises(WouldaError, match="the metrics changed"):
        woulda.run("greedy-casino", "thompson", runs=3, steps=60, metrics=metrics | {"obeys": all_obey}, out="out")


def test_a_function_that_writes_to_its_step_changes_nothing():
    def centred(step):
        step.reward[:] -= 0.5
        step.action[:] = 0
        return step.reward

    centred.batched = True
    plain, results = (woulda.run("greedy-casino", "ucb", 3, 30, metrics=each) for each in (None, {"centred": centred}))
    assert results.per_run().head(len(plain.per_run())).equals(plain.per_run())
    assert results.mean("ucb", "centred") == pytest.approx(plain.mean("ucb", "reward") - 0.5)


def test_an_infinite_value_is_not_left_out_of_a_mean():
    results = woulda.run("greedy-casino", "ucb", 2, 30, metrics={"loss": lambda step: np.inf if step.action else 1})
    with pytest.raises(WouldaError, match="not finite"):
        results.mean("ucb", "loss")


class Spy:
    def __init__(self, briefing, rng):
        pass

    def act(self, obs, intent):
        assert intent is None
        return 0

    def update(self, step):
        assert step.intent is None and step.next_intent is None and not step.feedback


def test_a_metric_reads_what_the_agent_is_not_shown():
    problem = {"name": "random-bandit", "shape": "action"}
    metrics = {"shown": lambda step: step.intent is not None and len(step.feedback) > 0}
    blind = {"name": Spy, "intent": False, "feedback": False, "label": "spy"}
    assert woulda.run(problem, blind, runs=2, steps=5, metrics=metrics).mean("spy", "shown") == 1


class SideBySide:
    batched, copies = True, 3

    def __init__(self, briefing, rng):
        self.runs = briefing.runs

    def act(self, obs, intent, t):
        return np.tile([1, 0, 0], self.runs)

    def metrics(self):
        return {"each": np.arange(self.runs), "all": 7}


def test_only_the_copies_that_count_are_averaged():
    results = woulda.run("greedy-casino", SideBySide, runs=2, steps=7, metrics={"action": lambda step: step.action})
    assert list(curve(results, "action", 1).values()) == pytest.approx([1, 1 / 2, 1 / 3, 2 / 4, 2 / 5, 2 / 6, 3 / 7])
    assert (results.mean("SideBySide", "each"), results.mean("SideBySide", "all")) == (0.5, 7)


class Learner:
    """Its recommendations draw from the generator that it explores with, and it holds what cannot be copied."""

    def __init__(self, briefing, rng, report=None):
        self.rng, self.report, self.updates = rng, report, 0
        self.wins = np.zeros(2)
        self.uncopied = (number for number in range(3))

    def act(self, obs, intent):
        return self.rng.integers(2)

    def update(self, step):
        self.updates += 1
        self.wins[step.action] += step.reward

    def recommend(self, obs, intent):
        return np.argmax(self.wins + 0.1 * self.rng.random(2))

    def metrics(self):
        return self.report or ({"updates": self.updates} if self.updates >= 3 else {})


class Enclosed(Learner):
    def __init__(self, briefing, rng):
        super().__init__(briefing, rng)
        self.draw = lambda: rng.random(2)

    def recommend(self, obs, intent):
        return np.argmax(self.wins + 0.1 * self.draw())


def test_an_agent_reports_once_it_has_learned_from_the_step():
    results = woulda.run("no-confounding", Learner, runs=2, steps=300)
    reported = curve(results, "updates", 1)
    assert min(reported) == 3 and all(step == value for step, value in reported.items())
    assert results.mean("Learner", "updates") == 300


@pytest.mark.parametrize(
    ("problem", "agent", "metric"),
    [
        ("no-confounding", Learner, "simple_regret"),
        ("no-confounding", Enclosed, "simple_regret"),
        ("no-confounding", "random", "simple_regret"),
        ("greedy-casino", "causal-thompson", "simple_regret"),
        ("inventory", "q-learning", "final_return"),
    ],
)
def test_an_evaluation_is_the_end_of_a_shorter_run_and_disturbs_nothing(problem, agent, metric):
    evaluated = woulda.run(problem, agent, runs=4, steps=250, evaluate_every=111)
    assert evaluated.per_run().equals(woulda.run(problem, agent, runs=4, steps=250).per_run())
    rows = evaluated.curves(per_run=True).filter(metric=metric)
    assert rows["step"].unique().sort().to_list() == [111, 222, 250]
    shorter = woulda.run(problem, agent, runs=4, steps=111).per_run().filter(metric=metric)
    assert rows.filter(step=111)["value"].equals(shorter["value"])


def test_a_loss_that_diverged_is_absent_and_not_averaged_away():
    results = woulda.run("no-confounding", {"name": Learner, "report": {"loss": float("inf")}, "label": "a"}, 2, 5)
    with pytest.raises(WouldaError, match="not finite"):
        results.mean("a", "loss")
    assert "No loss for 'a' on 'no-confounding'" in str(results)


@pytest.mark.parametrize(
    ("report", "keys", "message"),
    [
        ({"reward": 1}, {}, "cannot report a metric called 'reward'"),
        ({"loss": "low"}, {}, "'loss' gives 'low'"),
        ({"loss": [1, 2, 3]}, {}, "Give one number"),
        ([1], {}, "Return a dict of numbers"),
        (None, {"metrics": {"cost": obeys}}, "cannot be called 'cost'"),
        (None, {"metrics": {"mine": 3}}, "Give a function of a step"),
        (None, {"metrics": {"mine": lambda step: step.nothing}}, "'mine' raised AttributeError"),
        (None, {"metrics": {"mine": obeys}, "metric": "mine"}, "cannot tell whether more is better"),
        (None, {"evaluate_every": 1, "steps": 5000}, "Raise it to 5 or more"),
    ],
)
def test_what_cannot_be_a_metric_is_refused(report, keys, message):
    with pytest.raises(WouldaError, match=message):
        woulda.run("no-confounding", {"name": Learner, "report": report}, **{"runs": 2, "steps": 5} | keys)


def test_tensorboard_gets_every_curve_under_the_label_and_the_run():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    agents = [{"name": Learner, "label": "mine"}, {"name": "thompson", "label": "../up"}]
    for _ in range(2):  # The second try replaces the first.
        results = woulda.run("no-confounding", agents, runs=2, steps=30, evaluate_every=10, tensorboard="boards")
    folders = sorted(path.parts[1:] for path in Path("boards").glob("*/*/*"))
    assert [parts[2] for parts in folders] == ["run-0", "run-1"] * 2 and list(Path().iterdir()) == [Path("boards")]
    for label, folder in [("../up", folders[1]), ("mine", ("no-confounding", "mine", "run-1"))]:
        events = EventAccumulator(str(Path("boards", *folder))).Reload()
        expected = results.curves(per_run=True).filter(agent=label, run=1).partition_by("metric", as_dict=True)
        assert set(events.Tags()["scalars"]) == {name for (name,) in expected}
        for (name,), rows in expected.items():
            assert [event.step for event in events.Scalars(name)] == rows["step"].to_list()
            assert [event.value for event in events.Scalars(name)] == pytest.approx(rows["value"].to_list(), abs=1e-5)


class Drawing:
    def __init__(self, briefing, rng):
        import torch

        self.weight = torch.nn.Linear(1, 1).weight
        self.draw = torch.rand

    def act(self, obs, intent):
        return int(self.draw(1) + random.random() + np.random.random() < 1.5)  # noqa: NPY002

    def metrics(self):
        return {"weight": self.weight}


def test_torch_is_seeded_for_each_run_and_put_back():
    import torch

    before, of_python = torch.get_rng_state(), random.getstate()
    few, many, other = (woulda.run("greedy-casino", Drawing, runs, 20, seed) for runs, seed in [(2, 0), (4, 0), (2, 1)])
    assert torch.equal(before, torch.get_rng_state()) and of_python == random.getstate()
    assert few.per_run().equals(many.per_run().filter(many.per_run()["run"] < 2))
    weights = [results.per_run().filter(metric="weight")["value"].to_list() for results in (many, other)]
    assert len({*weights[0], *weights[1]}) == 6
    assert len(many.trace("Drawing", 3)) == 20
    assert woulda.train("greedy-casino", Drawing, 20, run=3).weight.item() == weights[0][3]


def test_an_agent_in_torch_draws_in_a_loop_of_ones_own_as_in_an_experiment():
    played = woulda.run("greedy-casino", Drawing, runs=2, steps=40, seed=3).trace("Drawing", 1)["action"].to_list()
    agent, rival = (woulda.make_agent(Drawing, "greedy-casino", 40, seed=3, run=run) for run in (1, 0))
    before = random.getstate()
    actions = [(agent.act(intent=0), rival.act(intent=0)) for _ in played]
    assert [own for own, _ in actions] == played != [other for _, other in actions]
    assert random.getstate() == before
