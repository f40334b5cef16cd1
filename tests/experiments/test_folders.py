import errno
import json
import os
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal
from racing import MODEL, Broken, Switcher, casino  # noqa: F401
from scipy import stats

import woulda
from woulda import WouldaError
from woulda.experiments.results.store import locked
from woulda.experiments.runner import workers

pytestmark = pytest.mark.usefixtures("casino")


@pytest.fixture
def played(monkeypatch):
    """The agent and the runs of each block that is played."""
    calls, play = [], workers.play

    def counted(setting, runs, *others):
        calls.append((setting.agent.label, runs))
        return play(setting, runs, *others)

    monkeypatch.setattr(workers, "play", counted)
    return calls


def race(agents="thompson", problem="casino.toml", **changes):
    return woulda.run(problem, agents, **{"runs": 6, "steps": 20, "out": "out"} | changes)


def test_only_what_is_new_is_computed(played):
    race()
    played.clear()
    grown = race(["random", "thompson"], runs=8)
    assert played == [("random", range(8)), ("thompson", range(6, 8))]
    assert grown.summary().equals(race(["random", "thompson"], runs=8, out=None).summary())
    assert woulda.load("out").summary().equals(grown.summary())


def test_asking_for_less_loses_nothing():
    whole = race(["thompson", "random"])
    summary = Path("out/summary.csv").read_text()
    assert race(runs=3).summary().equals(race(runs=3, out=None).summary())
    assert Path("out/summary.csv").read_text() == summary
    assert woulda.load("out").per_run().equals(whole.per_run())


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"seed": 1}, "seed"),
        ({"seed": 1, "agents": "random"}, "seed"),
        ({"steps": 19}, "steps"),
        ({"steps": 21, "agents": "random"}, "steps"),
        ({"logs": {"observational": 5}}, "logs"),
        ({"agents": {"name": "thompson", "intent": True, "label": "thompson"}}, "agent's code or options"),
        ({"problem": {"name": "casino.toml", "bonus": 0.2}, "agents": "random"}, "problem's model"),
        ({"problem": "greedy-casino"}, "shares no problem"),
    ],
)
def test_a_different_experiment_is_refused_unless_it_is_to_replace(changes, cause):
    race()
    before = {path: path.read_bytes() for path in Path("out").glob("[!.]*.*")}
    with pytest.raises(WouldaError, match=cause):
        race(**changes)
    assert before == {path: path.read_bytes() for path in before}
    race(**changes, replace=True)
    assert woulda.load("out").summary().equals(race(**changes, out=None).summary())


@pytest.mark.parametrize(
    "holding", [lambda k: stats.norm(k), lambda k: pl.DataFrame({"k": [k]}), lambda k: np.vectorize(lambda x: x + k)]
)
def test_a_library_s_object_that_an_equation_uses_is_part_of_the_model(holding, played):
    def problem(held):
        def paid(X):
            return X * (held is not None)

        scm = woulda.SCM(equations={"X": "bernoulli(0.5)", "Y": paid})
        return woulda.Problem(scm, action="X", reward="Y")

    race(problem=problem(holding(1)))
    np.random.seed(1)  # noqa: NPY002  A SciPy distribution holds the global generator.
    race(problem=problem(holding(1)))
    assert len(played) == 1
    with pytest.raises(WouldaError, match="problem's model"):
        race(problem=problem(holding(2)))


def test_an_edited_model_is_never_mixed_with_old_results():
    race()
    Path("casino.toml").write_text(MODEL.replace("0.15", "0.16"))
    with pytest.raises(WouldaError, match="model changed"):
        race(runs=12)
    with pytest.raises(WouldaError, match="has changed since"):
        woulda.load("out").trace("thompson")


@pytest.mark.parametrize("values", [[0.2], [0.1, 0.2]])
def test_nor_with_other_points_of_its_sweep(values):
    race(sweep={"problem.bonus": [0.1, 0.3]})
    race(sweep={"problem.bonus": [0.3, 0.4]})
    assert set(woulda.load("out").summary()["problem.bonus"]) == {0.1, 0.3, 0.4}
    Path("casino.toml").write_text(MODEL.replace("0.15", "0.16"))
    with pytest.raises(WouldaError, match="changed"):
        race(sweep={"problem.bonus": values})
    race(sweep={"problem.bonus": values}, replace=True)
    assert set(woulda.load("out").summary()["problem.bonus"]) == set(values)


def test_another_agent_under_an_old_label_is_never_mixed_into_its_sweep():
    race({"name": Switcher, "label": "mine"}, sweep={"mine.rate": [0.1]})
    with pytest.raises(WouldaError, match="'mine' has changed"):
        race({"name": Broken, "label": "mine"}, sweep={"mine.rate": [0.2]})


def test_a_cell_outside_a_sweep_is_not_drawn_across_it():
    race(sweep={"problem.bonus": [0.1, 0.3]})
    race()
    sweep, curves = woulda.load("out").plot().axes
    assert (curves.get_xlabel(), sweep.get_xlabel(), len(set(sweep.lines[0].get_ydata()))) == ("step", "bonus", 2)


def test_a_headline_is_refused_at_once_or_shown_where_it_was_measured(played):
    for metric, cause in {"speed": "no metric", "model_steps": "is a count"}.items():
        with pytest.raises(WouldaError, match=cause):
            race(metric=metric)
    assert not played
    assert race(metric="episode_return").table().columns[2] == "counterfactual_regret"


def test_a_mended_agent_takes_the_place_of_its_failure(played):
    race(["thompson", {"name": Broken, "label": "mine"}])
    played.clear()
    race(["thompson", {"name": Switcher, "label": "mine"}])
    assert played == [("mine", range(6))]
    assert woulda.load("out").notes.failures == []


def test_loaded_results_trace_built_in_agents_and_import_no_others():
    results = race(["thompson", "racing:Switcher"])
    assert woulda.load("out").trace("thompson", 3).equals(results.trace("thompson", 3))
    with pytest.raises(WouldaError, match="your own code"):
        woulda.load("out").trace("Switcher")


def test_a_second_writer_is_turned_away():
    with locked(Path("out")), pytest.raises(WouldaError, match="Another command"):
        race()
    race()


def test_someone_elses_summary_is_not_overwritten():
    Path("summary.csv").write_text("mine")
    with pytest.raises(WouldaError, match="other results"):
        race(out=".")
    assert Path("summary.csv").read_text() == "mine"


def test_a_full_disk_is_a_clear_error_and_spares_finished_blocks(monkeypatch):
    def sync(descriptor):
        if list(Path("out/blocks").glob("*.parquet")):
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as full:
        full.setattr(os, "fsync", sync)
        with pytest.raises(WouldaError, match="No space left"):
            race(["thompson", "random"])
    assert woulda.load("out").summary().equals(race(out=None).summary())
    assert len(list(Path("out/blocks").iterdir())) == 1
    assert race(["thompson", "random"]).summary().equals(race(["thompson", "random"], out=None).summary())


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=60)
@given(pattern=st.sampled_from(["blocks/*", "manifest.json"]), place=st.floats(0, 0.999), bit=st.integers(0, 7))
def test_a_flipped_bit_is_refused_by_the_file_s_name(pattern, place, bit):
    if not Path("out").exists():
        race()
    (file,) = Path("out").glob(pattern)
    whole = file.read_bytes()
    damaged = bytearray(whole)
    damaged[int(place * len(whole))] ^= 1 << bit
    file.write_bytes(damaged)
    try:
        with pytest.raises(WouldaError, match=f"{file.name} is damaged"):
            woulda.load("out")
    finally:
        file.write_bytes(whole)


def test_a_damaged_block_is_played_again_and_no_other(played, cli):
    race(runs=4)
    right = race(runs=8).per_run()
    first, second = sorted(Path("out/blocks").iterdir())
    second.write_bytes(first.read_bytes())
    done = cli("report", "out")
    assert done.status == 2 and second.name in done.err
    played.clear()
    assert race(runs=8).per_run().equals(right)
    assert played == [("thompson", range(4, 8))]
    assert woulda.load("out").per_run().equals(right)


def test_a_damaged_manifest_is_written_anew_only_on_request(played):
    right, file = race().summary(), Path("out/manifest.json")
    file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    assert woulda.load("out").summary().equals(right)
    file.write_bytes(file.read_bytes().replace(b'"runs": 6', b'"runs": 7'))
    with pytest.raises(WouldaError, match=r"manifest\.json is damaged.*--replace"):
        race()
    race(replace=True)
    assert woulda.load("out").summary().equals(right) and len(played) == 1


def test_a_newer_or_a_stranger_s_manifest_is_left_alone():
    Path("out").mkdir()
    for text, remedy in {'{"format": 4}': "Upgrade", '{"format": "web"}': "another folder"}.items():
        Path("out/manifest.json").write_text(text)
        with pytest.raises(WouldaError, match=remedy):
            race(replace=True)
        assert Path("out/manifest.json").read_text() == text


def test_a_folder_of_format_1_grows_into_the_present_format(played):
    """Format 1 is format 2 without the checksums and the note of what is unverified."""
    race()
    (block,) = Path("out/blocks").iterdir()
    block.rename(block.with_stem(block.stem.rpartition("-")[0]))
    file = Path("out/manifest.json")
    manifest = json.loads(file.read_text()) | {"format": 1}
    del manifest["checksum"], manifest["notes"]["unverified"]
    file.write_text(json.dumps(manifest))
    played.clear()
    race(runs=8)
    assert played == [("thompson", range(6, 8))] and json.loads(file.read_text())["format"] == 3
    assert woulda.load("out").per_run().equals(race(runs=8, out=None).per_run())


def test_a_block_of_format_1_that_cannot_be_read_is_named():
    shutil.copytree(Path(__file__).parent / "format-1", "out")
    block = next(Path("out/blocks").iterdir())
    block.write_bytes(b"PAR1 and no more")
    with pytest.raises(WouldaError, match=f"{block.name} is damaged"):
        woulda.load("out").summary()


def test_results_of_format_1_always_open():
    """The folder was written by version 0.1.0. Never write it again: add another for a new format."""
    folder = Path(__file__).parent / "format-1"
    results = woulda.load(folder)
    results.export("summary.csv", results.summary().drop("given"))
    assert Path("summary.csv").read_text() == (folder / "summary.csv").read_text()
    assert results.curves().filter(agent="natural", metric="counterfactual_regret")["mean"][-1] == pytest.approx(3)
    results.report("report.html")


def test_blocks_that_hold_only_sums_of_squares_always_open():
    """The folder is of format 2, and `curves.csv` holds its curves as they were read then. Never write it again."""
    folder = Path(__file__).parent / "format-2"
    assert "sum_of_squared_deviations" not in pl.read_parquet(folder / "blocks").columns
    assert_frame_equal(woulda.load(folder).curves().drop("given"), pl.read_csv(folder / "curves.csv"), abs_tol=1e-7)


def test_results_of_format_3_always_open():
    """The CSV files hold the tables of the command that wrote the folder. Never write it again."""
    folder = Path(__file__).parent / "format-3"
    results = woulda.load(folder)
    results.export("summary.csv", results.summary())
    assert Path("summary.csv").read_text() == (folder / "summary.csv").read_text()
    for name in ("curves", "run-curves", "episode-curves", "run-episode-curves"):
        curves = results.curves(per_run="run" in name, by="episode" if "episode" in name else "step")
        expected = pl.read_csv(folder / f"{name}.csv")
        assert_frame_equal(curves.select(expected.columns), expected, abs_tol=1e-6, check_dtypes=False)
    results.report("report.html")
    assert "treated = &#34;mine:treated&#34;" in Path("report.html").read_text(encoding="utf-8")
