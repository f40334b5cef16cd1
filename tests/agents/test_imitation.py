"""Clones against the exact values of their experts."""

from dataclasses import replace

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from random_graphs import graphs

import woulda
from woulda import SCM, Problem, WouldaError
from woulda.agents.protocol import BatchRng
from woulda.agents.registry import AgentSpec
from woulda.envs.offline_data import LogSizes
from woulda.experiments.play import Setting, play
from woulda.experiments.play.setting import Player

ENDLESS = {"observational": 1000, "expected": True}


def returns(problem, agent, logs, runs=range(1)):
    setting = Setting(Problem.load(problem), AgentSpec.parse(agent), 0, logs=LogSizes(**logs))
    return play(setting, runs).finals["final_return"]


def earned(problem, agent, logs=ENDLESS, **options):
    return returns(problem, {"name": agent, **options}, logs)[0]


def random_equation(rng, causes):
    table = np.reshape([rng.choice([0.03, 0.3, 0.97, 0.97, 0.03]) for _ in range(2 ** len(causes))], [2] * len(causes))
    return f"bernoulli({table.tolist()}{''.join(f'[{cause}]' for cause in causes)})"


def random_model(graph, rng):
    shared = {f"u{k}": pair for k, pair in enumerate(sorted(map(sorted, graph.bidirected)))}
    causes = {name: [*graph.parents(name), *(u for u in shared if name in shared[u])] for name in graph.nodes}
    equations = {name: random_equation(rng, causes[name]) for name in graph.nodes}
    return SCM(noise=dict.fromkeys(shared, "bernoulli(0.5)"), equations=equations)


@pytest.mark.parametrize(
    ("inputs", "sampling", "greedy"), [([], 0.85, 0.85), (["Z"], 0.91, 1.0), (["Z", "W"], 14 / 17, 0.7)]
)
def test_the_lamp_misleads_a_clone_that_reads_it(inputs, sampling, greedy):
    assert earned("warning-lamp", "cloning", inputs=inputs) == pytest.approx(sampling, abs=1e-12)
    assert earned("warning-lamp", "cloning", inputs=inputs, sample=False) == pytest.approx(greedy, abs=1e-12)


@pytest.mark.parametrize(("problem", "naive", "expert"), [("warning-lamp", 14 / 17, 0.91), ("second-guess", 0.5, 0.9)])
def test_the_causal_clone_earns_what_the_expert_does(problem, naive, expert):
    found = [earned(problem, agent) for agent in ("cloning", "causal-cloning", "natural")]
    assert found == pytest.approx([naive, expert, expert], abs=1e-12)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(graphs(most=6), st.randoms(use_true_random=True))
def test_on_a_random_model_it_matches_the_expert_or_no_inputs_meet_the_criterion(graph, rng):
    *earlier, reward = graph.nodes
    turns = sorted(rng.sample(range(len(earlier)), rng.randint(1, 2)))
    sees = {earlier[turn]: earlier[:turn] for turn in turns}
    problem = Problem(random_model(graph, rng), decisions=sees, reward=reward)
    try:
        graph.pi_backdoor(sees, reward)  # which tests/scm_core/test_imitation.py compares with a search of all sets
    except WouldaError:
        with pytest.raises(WouldaError, match="stays open"):
            earned(problem, "causal-cloning")
    else:
        assert earned(problem, "causal-cloning") == pytest.approx(problem.optimum.observational, abs=1e-9)


def random_process(rng):
    """Six variables in a step. Some last, some are hidden, some read `t`, and one may end the episode."""
    names = ["A", "B", "X", "C", "D", "Y"]
    hidden = [name for name in "ABC" if rng.random() < 0.35]
    carried = rng.sample(["A", "B", "X", "C"], rng.randint(1, 3))
    lagged = [f"prev({name})" for name in carried]
    causes = {
        name: [each for each in names[:k] if rng.random() < 0.35] + [each for each in lagged if rng.random() < 0.25]
        for k, name in enumerate(names)
    }
    causes["Y"] = sorted({"X", *causes["Y"]})
    equations = {name: random_equation(rng, causes[name]) + " ^ (t == 1)" * (rng.random() < 0.15) for name in names}
    if rng.random() < 0.4:
        equations["A"] = rng.choice(lagged)
    shown = [name for name in ("A", "B", *lagged) if name.removeprefix("prev(")[0] not in hidden]
    if rng.random() < 0.2:
        equations["clock"] = "t"
        shown.append(rng.choice(["clock", "t"]))
    scm = SCM(equations=equations, initial=dict.fromkeys(carried, "bernoulli(0.1)"), hidden=hidden)
    observe = [name for name in shown if rng.random() < 0.85]
    return Problem(scm, action="X", reward="Y", observe=observe, horizon=3, terminal=rng.choice(["D", None, None]))


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.randoms(use_true_random=True))
def test_over_time_it_matches_the_expert_unless_it_refuses(rng):
    problem = random_process(rng)
    try:
        found = earned(problem, "causal-cloning", {"observational": 20_000})
    except WouldaError as refusal:
        assert "stays open" in str(refusal)
    else:
        assert found == pytest.approx(problem.value("natural"), abs=0.025)


@pytest.mark.parametrize("observe", [[], ["t"], ["clock"]])
def test_it_reads_the_step_where_the_expert_may(observe):
    scm = SCM(equations={"clock": "t", "X": "t % 2", "Y": "X == t % 2"})
    problem = Problem(scm, action="X", reward="Y", observe=observe, horizon=4)
    assert earned(problem, "causal-cloning", {"observational": 5}) == pytest.approx(4)


def test_a_state_that_is_worked_out_before_the_action_is_enough():
    equations = {"S": "prev(S) ^ prev(X) ^ bernoulli(0.1)", "X": "S ^ bernoulli(0.2)", "Y": "X == S"}
    problem = Problem(
        SCM(initial={"S": "0", "X": "0"}, equations=equations), action="X", reward="Y", observe="S", horizon=3
    )
    assert woulda.train(problem, "causal-cloning", 0, logs={"observational": 5}).inputs == [("S",)]


def test_a_confounder_that_acts_a_step_later_is_a_back_door():
    equations = {"S": "prev(H)", "X": "U", "H": "X == U", "Y": "S"}
    scm = SCM(noise={"U": "bernoulli(0.5)"}, initial={"H": "0"}, equations=equations, hidden=["H"])
    with pytest.raises(WouldaError, match="stays open"):
        earned(Problem(scm, action="X", reward="Y", observe="S", horizon=3), "causal-cloning", {"observational": 5})


def test_in_an_mdp_it_reads_the_state_and_not_the_lamp():
    equations = {
        "W": "lapse | ice",
        "X": "prev(S) ^ lapse",
        "Y": "(X == prev(S)) | (ice == 0)",
        "S": "Y ^ bernoulli(0.4)",
    }
    scm = SCM(noise=dict.fromkeys(["lapse", "ice"], "bernoulli(0.3)"), initial={"S": "0"}, equations=equations)
    problem = Problem(scm, action="X", reward="Y", observe=["prev(S)", "W"], horizon=5)
    logs = {"observational": 10_000}
    assert woulda.train(problem, "causal-cloning", 0, logs=logs).inputs == [("prev(S)",)]
    assert earned(problem, "causal-cloning", logs) == pytest.approx(5 * 0.91, abs=0.01)
    assert earned(problem, "cloning", logs) == pytest.approx(5 * 14 / 17, abs=0.03)


def test_it_reads_what_decides_the_allowed_actions():
    equations = {"M": "bernoulli(0.5)", "X": "M * bernoulli(0.8)", "Y": "X"}
    problem = Problem(SCM(equations=equations), action="X", reward="Y", observe="M", allowed="X <= M")
    assert earned(problem, "causal-cloning") == pytest.approx(0.4)


def test_the_brake_light_confuses_a_greedy_clone():
    logs = {"observational": 20_000}
    assert earned("brake-light", "cloning", logs, sample=False) == pytest.approx(11.976942, abs=1e-6)
    assert earned("brake-light", "cloning", logs, sample=False, inputs=["sensor"]) == pytest.approx(16)
    assert earned("brake-light", "cloning", logs) == pytest.approx(13.964088, abs=0.04)
    assert earned("brake-light", "cloning", logs, inputs=["sensor"]) == pytest.approx(13.6, abs=0.04)
    with pytest.raises(WouldaError, match="brake <-> Y"):
        earned("brake-light", "causal-cloning", logs)


@pytest.mark.parametrize(("lag", "gain", "steady", "shaken"), [(0, -0.25, 18 / 7, 12), (1, -0.5, 2, 8)])
def test_an_earlier_state_undoes_the_bias_of_a_lasting_tremor(lag, gain, steady, shaken):
    problem = Problem.load("shaky-hand")
    agent = {"name": "instrumented-cloning", "lag": lag}
    clone = woulda.train(problem.with_parameters(horizon=1000), agent, 0, logs={"observational": 100})
    assert clone.recommend([[0.0], [1.0]], None, [0, 0]).ravel() == pytest.approx([0, gain], abs=0.015)
    assert not clone.conclusions
    assert problem.value(f"{gain} * prev(S)") == pytest.approx(-steady)
    shaking = replace(
        problem.scm, equations={**problem.scm.equations, "X": f"{gain} * prev(S) + tremor + prev(tremor)"}
    )
    played = Problem(shaking, action="X", bounds={"X": [-20, 20]}, reward="Y", horizon=1000).value("natural")
    assert played / 1000 == pytest.approx(-shaken, abs=0.2)


def with_expert(rule, **equations):
    problem = Problem.load("shaky-hand")
    scm = replace(problem.scm, equations={**problem.scm.equations, "X": rule, **equations})
    return Problem(scm, action="X", bounds={"X": [-50, 50]}, reward="Y", observe="prev(S)", horizon=50)


def test_the_instrument_finds_a_curve_and_says_when_it_is_weak():
    logs = {"observational": 1000}
    curved = with_expert("0.2 * prev(S) ** 2 + tremor + prev(tremor)", S="0.8 * prev(S) + tremor")
    clone = woulda.train(curved, "instrumented-cloning", 0, logs=logs)
    assert clone.recommend([[-2.0], [0.0], [2.0]], None, [0] * 3).ravel() == pytest.approx([0.8, 0, 0.8], abs=0.06)
    forgetful = with_expert("prev(S) + tremor + prev(tremor)", S="tremor")
    assert "says little" in woulda.train(forgetful, "instrumented-cloning", 0, logs=logs).conclusions[0]


def two_ways(side):
    """The expert swerves left or right, and their mean crashes."""
    equations = {"Z": side, "X": "Z + 4 * bernoulli(0.5) - 2 + normal(0, 0.2)", "Y": "abs(abs(X - Z) - 2) < 0.6"}
    return Problem(SCM(equations=equations), action="X", bounds={"X": [-9, 9]}, reward="Y", observe="Z")


@pytest.mark.parametrize("side", ["bernoulli(0.5)", "normal(0, 1)"])
def test_continuous_actions_are_drawn_from_every_mode(side):
    logs = {"observational": 2000}
    assert earned(two_ways(side), "causal-cloning", logs, updates=400) > 0.95
    assert earned(two_ways(side), "cloning", logs, updates=100, sample=False) < 0.05


def test_a_network_samples_as_the_table_does():
    found = earned("warning-lamp", "cloning", policy="network", updates=200, logs={"observational": 20_000})
    assert found == pytest.approx(14 / 17, abs=0.01)


def test_decisions_may_be_finite_and_continuous_in_one_problem():
    equations = {"Z": "bernoulli(0.5)", "A": "Z", "B": "3 * A + normal(0, 0.1)", "Y": "(A == Z) * (abs(B - 3 * Z) < 1)"}
    decisions = {"A": ["Z"], "B": ["Z", "A"]}
    problem = Problem(SCM(equations=equations), decisions=decisions, bounds={"B": [-5, 5]}, reward="Y")
    assert earned(problem, "causal-cloning", {"observational": 200}) == 1


class Signpost(gymnasium.Env):
    """The bright half of a picture shows the way, unless a flag or a word reverses it."""

    action_space = spaces.Discrete(2)
    observation_space = spaces.Dict(
        picture=spaces.Box(0, 255, (16, 16, 1), np.uint8),
        flag=spaces.Discrete(2, start=5),
        word=spaces.Text(7),
    )

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        side, flag = self.np_random.integers(2, size=2).tolist()
        picture = self.np_random.integers(50, size=(16, 16, 1), dtype=np.uint8)
        picture[:, 8 * side : 8 * side + 8] += 200
        self.way = side ^ flag
        self.obs = {"picture": picture, "flag": 5 + flag, "word": ["ahead", "reverse"][flag]}
        return self.obs, {"natural_action": self.way}

    def step(self, action):
        return self.obs, float(action == self.way), True, False, {"natural_action": 0}


@pytest.mark.parametrize(
    "agent",
    [
        {"name": "cloning", "inputs": ["obs_picture", "obs_word"]},
        {"name": "causal-cloning", "graph": "dag { {obs_picture obs_flag} -> {action reward}; action -> reward }"},
    ],
)
def test_a_clone_reads_pictures_choices_and_text(agent):
    clone = woulda.train({"gym": Signpost}, agent | {"updates": 120}, 0, logs={"observational": 200})
    env = Signpost()
    assert np.mean([clone.act(env.reset(seed)[0], None, 0)[0] == env.way for seed in range(30)]) > 0.9
    assert clone._rules[0]._network._images
    with pytest.raises(WouldaError, match="Give a point of"):
        clone.act({"flag": 5}, None, 0)


CASES = [("warning-lamp", "causal-cloning"), ("shaky-hand", "instrumented-cloning"), ("second-guess", "cloning")]
CASES += [("windy-cartpole", {"name": "cloning", "updates": 10})]


@pytest.mark.parametrize(("problem", "agent"), CASES)
def test_a_run_is_the_same_in_any_batch(problem, agent):
    together, alone = (returns(problem, agent, {"observational": 20}, runs) for runs in (range(3), range(2, 3)))
    assert together[2] == pytest.approx(alone[0], rel=1e-9)


@pytest.mark.parametrize(("problem", "agent"), CASES)
def test_no_clone_reads_a_reward(problem, agent):
    spec = AgentSpec.parse(agent)
    briefing = Player.of(Setting(Problem.load(problem), spec, 0, logs=LogSizes(observational=20)), range(1)).briefing
    steps = briefing.logs.observational.steps
    blanked = briefing.logs.map(lambda part: replace(part, steps=part.steps._replace(reward=None, feedback={})))
    clones = [
        spec.build(replace(briefing, logs=logs), BatchRng(np.int64(0), np.arange(1)))
        for logs in (briefing.logs, blanked)
    ]
    assert np.array_equal(*(clone.recommend(steps.obs, None, steps.t) for clone in clones))


@pytest.mark.parametrize("problem", ["warning-lamp", "pig-farm", "treatment-regime"])
@pytest.mark.parametrize("sample", [True, False])
def test_a_tabulated_clone_draws_as_its_rules_do(problem, sample):
    agent = {"name": "cloning", "sample": sample}
    tabulated, plain = (woulda.train(problem, agent, 0, logs={"observational": 50}) for _ in range(2))
    plain._tables = None
    steps = plain.briefing.logs.observational.steps
    assert tabulated.policy_tables() is not None
    assert np.array_equal(*(clone.recommend(steps.obs, None, steps.t) for clone in (tabulated, plain)))


def test_a_cell_that_the_logs_lack_takes_the_shares_of_all():
    scm = SCM(values={"Z": [0, 1]}, equations={"Z": "bernoulli(1e-9)", "X": "bernoulli(0.25)", "Y": "X"})
    clone = woulda.train(Problem(scm, action="X", reward="Y", observe="Z"), "cloning", 0, logs={"observational": 5000})
    seen, unseen = clone.policy_tables()[0, 0]
    assert seen.tolist() == unseen.tolist() == pytest.approx([0.75, 0.25], abs=0.02)


@pytest.mark.parametrize(
    ("problem", "agent", "logs", "reason"),
    [
        ("warning-lamp", "cloning", {"experimental": 10}, "natural actions"),
        ("warning-lamp", {"name": "cloning", "inputs": ["Y"]}, ENDLESS, "does not see"),
        ("warning-lamp", {"name": "causal-cloning", "graph": "X -> Y"}, ENDLESS, "has a graph"),
        ({"name": "warning-lamp", "graph": "unknown"}, "causal-cloning", ENDLESS, "option `graph`"),
        (
            {"gym": Signpost},
            {"name": "causal-cloning", "graph": "obs_flag -> action -> reward"},
            {"observational": 5},
            "later steps",
        ),
        ("greedy-casino", "causal-cloning", ENDLESS, "X <-> Y stays open"),
        ("pomis-1", "cloning", ENDLESS, "interventions"),
        ("warning-lamp", "instrumented-cloning", ENDLESS, "continuous"),
    ],
)
def test_what_cannot_be_cloned_is_refused(problem, agent, logs, reason):
    with pytest.raises(WouldaError, match=reason):
        woulda.run(problem, agent, steps=0, logs=logs)


def test_a_curve_is_not_followed_past_the_states_that_show_it():
    equations = {
        "E": "normal(0, 0.5)",
        "A": "-tanh(prev(S)) + E + prev(E)",
        "S": "prev(S) + A + normal(0, 0.3)",
        "R": "-S**2",
    }
    scm = SCM(equations=equations, initial={"S": "normal(0, 2)", "E": "0.0"}, hidden=["E"])
    problem = Problem(scm, action="A", reward="R", observe=["prev(S)"], bounds={"A": [-20, 20]}, horizon=30)
    clone = woulda.train(problem, {"name": "instrumented-cloning", "degree": 3}, 0, logs={"observational": 1000})
    for state in -50.0, -5.0, -1.0, 1.0, 3.0, 5.0, 50.0:
        assert clone.recommend([state], None, 0).item() == pytest.approx(-np.tanh(state), abs=0.5)


@pytest.mark.parametrize("name", ["cloning", "offline-dqn"])
def test_a_network_reads_an_input_with_a_heavy_tail(name):
    scm = SCM(equations={"Z": "lognormal(0, 3)", "X": "Z > 0.2", "Y": "X == (Z > 0.2)"})
    problem = Problem(scm, action="X", reward="Y", observe="Z")
    logs = {"observational" if name == "cloning" else "experimental": 2000}
    assert woulda.run(problem, {"name": name, "label": "a", "updates": 200}, 1, 0, logs=logs).mean("a") > 0.95
