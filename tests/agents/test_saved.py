import zipfile
from collections import Counter, deque
from contextlib import suppress

import numpy as np
import pytest
from stateful import CASES, Averages, logs_for, problem_named

import woulda
from woulda import WouldaError
from woulda._base.archive import read_archive, write_archive
from woulda.agents.state import capture_data, restore_data

STEPS = 60


def answers(agent, problem):
    """Its recommendations on some real questions, or the probabilities that it draws them from."""
    if agent.policy_tables() is not None:
        return agent.policy_tables()
    if hasattr(agent, "rng"):
        agent.rng._address[1] = 0
    rows = agent.copies
    simulator = problem.simulate(np.arange(8 * rows), 0)
    obs = simulator.obs if agent.origin.options["observe"] else np.zeros(8 * rows, np.int32)
    obs, natural, t = (each.reshape(8, rows, *each.shape[1:]) for each in (obs, simulator.natural, simulator.t))
    return agent.recommend_each(obs, natural if agent.briefing.intent else None, t)


@pytest.mark.parametrize("case", CASES)
def test_every_agent_is_saved_is_loaded_as_it_was_and_goes_on(case, tmp_path):
    name, agent = CASES[case]
    problem, file = problem_named(name), tmp_path / "agent.zip"
    trained = woulda.train(problem, agent, STEPS, logs=logs_for(agent), save=file)
    loaded = woulda.train(problem, {**agent, "load": file}, 0)
    assert np.array_equal(answers(loaded, problem), answers(trained, problem))
    assert loaded.conclusions == trained.conclusions
    woulda.train(problem, {**agent, "load": file}, 2 * STEPS, seed=1, run=3).save(file)
    again = woulda.train(problem, {**agent, "load": file}, 0)
    assert hasattr(again, "model") or again.played >= 3 * STEPS - 8  # A rollout that is cut short is not learned.


def mean(problem, agent, steps, metric="final_return", **keys):
    results = woulda.run(problem, [{**agent, "label": "it"}], **{"runs": 3, "jobs": 1} | keys, steps=steps)
    return results.mean("it", metric)


def test_a_loaded_agent_keeps_its_counts_and_each_run_has_its_own_randomness(tmp_path):
    first = woulda.train("greedy-casino", "thompson", 20, save=tmp_path / "a")
    later = [woulda.train("greedy-casino", {"name": "thompson", "load": tmp_path / "a"}, 200, run=k) for k in range(3)]
    assert all((each.plays >= first.plays).all() and each.plays.sum() == 220 for each in later)
    assert len({each.plays.tobytes() for each in later}) > 1
    assert [each.turn.run.item() for each in later] == [0, 1, 2]


def test_a_clone_is_raced_without_its_logs_and_is_not_trained_again(tmp_path, monkeypatch):
    clone = {"name": "cloning", "policy": "network", "updates": 5, "hidden": [4]}
    trained = woulda.train("medical", clone, 0, logs={"observational": 20}, save=tmp_path / "a")
    monkeypatch.setattr("woulda.agents.imitation._network.minibatches", None)
    loaded = woulda.train("medical", {**clone, "load": tmp_path / "a"}, 0, seed=5)
    assert np.array_equal(loaded.policy_tables(), trained.policy_tables())
    assert np.isfinite(mean("medical", {**clone, "load": tmp_path / "a"}, 0))


def test_the_command_line_races_a_saved_agent(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    woulda.train("inevitable-regret", "causal-thompson", 100, save="a.agent")
    race = (
        'problem = "inevitable-regret"\nsteps = 0\nruns = 2\nagents = [{ name = "causal-thompson", load = "a.agent" }]'
    )
    (tmp_path / "race.toml").write_text(race)
    assert cli("run", "race.toml", "--out", "out").status == 0
    assert woulda.load("out").summary()["mean"].to_list() == [1]


def test_a_users_class_is_saved_and_each_run_keeps_its_own_generator(tmp_path):
    trained = woulda.train("no-confounding", Averages, 50, save=tmp_path / "a")
    loaded = [woulda.train("no-confounding", {"name": Averages, "load": tmp_path / "a"}, 0, run=k) for k in range(2)]
    assert all(np.array_equal(each.totals, trained.totals) for each in loaded)
    assert loaded[0].rng.random() != loaded[1].rng.random()
    assert mean("no-confounding", {"name": Averages, "load": tmp_path / "a"}, 30, "reward") > 0


def test_a_users_class_is_saved_from_a_loop_of_their_own(tmp_path):
    agent = woulda.make_agent(Averages, "no-confounding")
    agent.update(intent=0, action=1, reward=1)
    agent.save(tmp_path / "a")
    loaded = woulda.make_agent({"name": Averages, "load": tmp_path / "a"}, "no-confounding")
    assert np.array_equal(loaded.totals, agent.totals)
    assert not np.array_equal(loaded.totals, woulda.make_agent(Averages, "no-confounding").totals)


def test_a_class_that_cannot_be_saved_is_refused_before_it_trains(tmp_path):
    class Plain:
        def __init__(self, briefing, rng): ...
        def act(self, obs, intent):
            raise AssertionError

    class Odd(Plain):
        load_state_dict = None

        def state_dict(self):
            return {"seen": Counter()}

    for kind, message in [(Plain, "needs the methods state_dict"), (Odd, r"state_dict\(\)\['seen'\] is a Counter")]:
        with pytest.raises(WouldaError, match=message):
            woulda.train("greedy-casino", kind, 5, save=tmp_path / "a")


@pytest.mark.parametrize(
    ("problem", "agent", "message"),
    [
        ("greedy-casino", {"name": "ucb"}, 'agent was "thompson" when it was saved, and here is "ucb"'),
        ("greedy-casino", {"name": Averages}, 'agent was "thompson"'),
        ("greedy-casino", {"name": "thompson", "intent": True}, "option intent was false"),
        ("greedy-casino", {"name": "thompson", "forgetting": 0.5}, "option forgetting was 1.0"),
        ("pomis-2", {"name": "thompson"}, "space of actions"),
        ("greedy-casino", {"name": "a2c"}, "cannot load"),
        ("greedy-casino", {"name": "thompson", "load": "nowhere"}, "Cannot read nowhere"),
        ("greedy-casino", {"name": "thompson", "load": __file__}, "damaged, or woulda did not write it"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(problem, agent, message, tmp_path):
    woulda.train("greedy-casino", "thompson", 5, save=tmp_path / "a")
    with pytest.raises(WouldaError, match=message):
        woulda.run(problem, [{"load": tmp_path / "a", **agent}], runs=1, steps=5)


def test_the_file_of_one_of_the_librarys_algorithms_does_not_fit_another(tmp_path):
    woulda.train("greedy-casino", "a2c", 0, save=tmp_path / "a.zip")
    for name, message in [("ppo", "optimiser is another"), ("fast-ppo", "a zip of another kind")]:
        with pytest.raises(WouldaError, match=message):
            woulda.train("greedy-casino", {"name": name, "load": tmp_path / "a.zip"}, 5)


def test_a_damaged_file_is_refused_or_is_read_as_it_was(tmp_path):
    file = tmp_path / "a"
    write_archive(file, {"numbers": np.arange(40.0)})
    content = file.read_bytes()
    flipped = [content[:at] + bytes([content[at] ^ 0x55]) + content[at + 1 :] for at in range(len(content))]
    for damaged in [*flipped, content[:50], b""]:
        file.write_bytes(damaged)
        with suppress(WouldaError):
            assert read_archive(file)["numbers"].tolist() == list(range(40))
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("woulda.json", '{"@array": ["|O", [1], "C", 0]}')
        archive.writestr("arrays.bin", bytes(8))
    with pytest.raises(WouldaError, match="damaged"):
        read_archive(file)


def arrays_in(node):
    """The nodes of the arrays in a file, whether they are stored or left as built."""
    if isinstance(node, list) and node and isinstance(node[0], str) and node[0] in ("array", "built"):
        yield from [node] * (len(node) > 1)
    elif isinstance(node, list | dict):
        for part in node.values() if isinstance(node, dict) else node:
            yield from arrays_in(part)


@pytest.mark.parametrize(
    "case",
    ["ucbvi medical 0", "successive-rejects greedy-casino 0", "q-learning relapse-regime 1", "dovi robot-walk 0"],
)
def test_indices_and_shapes_from_a_file_never_reach_a_kernel(case, tmp_path):
    name, agent = CASES[case]
    problem, file = problem_named(name), tmp_path / "a"
    woulda.train(problem, agent, 20, logs=logs_for(agent), save=file)
    table = read_archive(file)
    logged = (
        [] if table["logs"] is None else [table["logs"][3]["parts"][2][0][3]["steps"][3][k] for k in ("obs", "action")]
    )
    for node in [*arrays_in(table["state"]), *logged]:
        original = list(node)
        forgeries = [np.zeros((0, 7), int)]
        if node[0] == "array" and node[2].dtype.kind == "i" and node[2].size:
            forgeries += [np.full_like(node[2], -(10**9))]
        for forged in forgeries:
            node[:] = "array", node[1], forged
            write_archive(file, table)
            with pytest.raises(WouldaError, match="does not fit"):
                woulda.train(problem, {**agent, "load": file}, 20)
        node[:] = original


@pytest.mark.parametrize("count", [np.nan, -np.inf, np.inf, -5])
def test_a_count_that_cannot_be_does_not_hang_a_sampler(count, tmp_path):
    trained = woulda.train("greedy-casino", "thompson", 5)
    trained.counts.cells[:] = trained.counts.present[:] = count
    trained.save(tmp_path / "a")
    assert woulda.train("greedy-casino", {"name": "thompson", "load": tmp_path / "a"}, 5).played == 10


def test_a_file_cannot_name_code(tmp_path):
    woulda.train("greedy-casino", Averages, 1, save=tmp_path / "a")
    table = read_archive(tmp_path / "a")
    for name in ("subprocess:Popen", "woulda.agents.state:partial", "woulda.agents.registry:AgentSpec"):
        write_archive(tmp_path / "a", table | {"state": {"instances": [["object", 0, name, {}]]}})
        with pytest.raises(WouldaError, match="does not fit"):
            woulda.train("greedy-casino", {"name": Averages, "load": tmp_path / "a"}, 1)


def test_plain_data_comes_back_as_it_was(tmp_path):
    torch = pytest.importorskip("torch")
    shared = np.asfortranarray(np.arange(6.0).reshape(2, 3))
    data = {(1, "a"): [shared, shared], 2: deque([{3}, b"x"], 5), "@array": (2**100, -np.inf, np.float32(1), "é")}
    tensors = [torch.ones(2, dtype=torch.bfloat16), torch.tensor(3), torch.zeros(0, 2), torch.eye(3)[:, 1] > 0]
    write_archive(tmp_path / "a", capture_data([data, tensors], "it"))
    back, their = restore_data(read_archive(tmp_path / "a"), "it")
    assert repr(back) == repr(data) and repr(their) == repr(tensors)
    assert back[1, "a"][0] is back[1, "a"][1] and np.isfortran(back[1, "a"][0])


def test_a_file_names_hidden_causes_alike_in_every_process(tmp_path):
    """The order of a set changes with the process's hash seed."""
    woulda.train("pomis-3", "thompson", steps=5).save(tmp_path / "saved")
    with zipfile.ZipFile(tmp_path / "saved") as archive:
        text = b"".join(map(archive.read, archive.namelist())).replace(b"\\", b"")
    assert b'[["W", "X"], ["Y", "Z"]]' in text


def test_fast_ppo_is_loaded_into_a_loop_of_one_environment(tmp_path):
    pytest.importorskip("torch")
    trained = woulda.train("medical", "fast-ppo", steps=STEPS, save=tmp_path / "agent")
    agent = woulda.make_agent({"name": "fast-ppo", "load": str(tmp_path / "agent")}, "medical", steps=STEPS)
    for obs in range(2):
        assert agent.recommend(obs, t=0) == trained.recommend(obs, None, 0)
    for _ in range(STEPS):
        agent.update(obs=0, action=agent.act(0), reward=1, next_obs=0)
