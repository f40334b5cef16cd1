"""`woulda play`, in a real terminal, through pipes, and from Python."""

import contextlib
import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import woulda
from woulda.envs import catalogue_index
from woulda.envs.rollout import rollout
from woulda.envs.simulator import Options
from woulda.teaching.console import read_choice

PLAY = [sys.executable, "-m", "woulda", "play"]


def typing(monkeypatch, *lines):
    """A keyboard that types these lines, and raises any that is an exception."""
    waiting = iter([*lines, EOFError()])

    def keyboard(prompt):
        print(prompt)
        if isinstance(line := next(waiting), BaseException):
            raise line
        return line

    monkeypatch.setattr("builtins.input", keyboard)


def labelled(*labels):
    scm = woulda.SCM(values={"X": labels}, equations={"X": "bernoulli(0.5)", "Y": f"1 if X == {labels[0]!r} else 0"})
    return woulda.Problem(scm, action="X", reward="Y")


@pytest.mark.parametrize("key", ["sendintr", "sendeof"])
@pytest.mark.skipif(sys.platform == "win32", reason="needs a Unix terminal")
def test_a_terminal_forgives_typos_and_scores_a_game_left_by_ctrl_c_or_ctrl_d(key):
    pexpect = pytest.importorskip("pexpect")
    terminal = pexpect.spawn(
        PLAY[0],
        [*PLAY[1:], "inevitable-regret", "--seed", "3"],
        encoding="utf-8",
        timeout=120,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job would ignore Ctrl-C.
    )
    for slip, reply in {"o": "'o' is not a choice", "": "Choose X by typing", "1.5": "not a choice"}.items():
        terminal.expect_exact("Your choice: ")
        terminal.sendline(slip)
        terminal.expect_exact(reply)
    for score in (1, 2):
        terminal.expect(r"Your gut says (\d)\. Your choice: ")
        terminal.sendline(f" {1 - int(terminal.match[1])} ")
        terminal.expect_exact(f"Your score is {score}.")
    terminal.expect_exact("Your choice: ")
    getattr(terminal, key)()
    if terminal.expect_exact(["Stopped.", pexpect.TIMEOUT], timeout=5):
        getattr(terminal, key)()  # Python overlooks a signal that falls between its prompt and its read.
    ending = terminal.read()
    terminal.close()
    assert "You scored 2 in 2 rounds." in ending and "Traceback" not in ending
    assert terminal.exitstatus == 0


def test_it_plays_through_pipes_in_cp1252_with_labels_outside_it(tmp_path):
    model = tmp_path / "tea.toml"
    model.write_text(
        '[values]\nX = ["café", "茶"]\n[equations]\nX = "bernoulli(0.5)"\nY = "X == \'café\'"\n'
        '[problem]\naction = "X"\nreward = "Y"\n',
        encoding="utf-8",
    )
    done = subprocess.run(
        [*PLAY, model, "--rounds", "2"],
        input="café\r\nCAF\r\n".encode("cp1252"),
        capture_output=True,
        env=os.environ | {"PYTHONIOENCODING": "cp1252"},
    )
    assert done.returncode == 0, done.stderr
    assert "You scored 2 in 2 rounds." in done.stdout.decode("cp1252")


def test_hidden_causes_and_optima_are_told_only_at_the_end(monkeypatch, capsys):
    typing(monkeypatch, "g", "?", "0", "q")
    game = woulda.play("greedy-casino", seed=0)
    during, after = capsys.readouterr().out.split("You scored")
    assert len(game.moves) == 2
    for secret in ("drunk", "blinking", "0.15", "0.45"):
        assert secret in after and secret not in during


@pytest.mark.parametrize("stop", [KeyboardInterrupt(), NotImplementedError(), "quit"])
def test_leaving_at_once_is_no_error(monkeypatch, capsys, stop):
    typing(monkeypatch, stop)
    assert woulda.play("medical").same_luck() == {"you": 0}
    assert "nothing to score" in capsys.readouterr().out


def test_a_drawing_is_given_only_what_is_observed():
    medical = woulda.Problem.load("medical")

    def scene(text):
        problem = woulda.Problem(medical.scm, hooks=woulda.Hooks(text=text), **medical.roles.model_dump())
        return woulda.play(problem, seed=0, choices=[]).scene

    assert scene(lambda variables: str(sorted(variables))) == "['prev(S)']"
    assert scene(lambda variables: f"mood {variables['mood']}").startswith("prev(S) = ")


@pytest.mark.parametrize(
    "name, changes", [("greedier-casino", {}), ("drifting-casino", {}), ("medical", {"horizon": 4}), ("pomis-2", {})]
)
def test_other_play_on_the_same_luck_is_what_playing_it_gives(name, changes):
    problem = woulda.Problem.load(name, **changes)
    labels = woulda.play(problem, choices=[]).labels
    choices = np.random.default_rng(0).choice(labels, 10).tolist()

    def played(choices):
        return woulda.play(problem, 10, seed=5, choices=choices)

    game = played(choices)
    for way, score in game.same_luck().items():
        if way.startswith("always "):
            assert score == pytest.approx(played([way.removeprefix("always ")] * 10).score)
        elif way == "following your gut":
            assert score == pytest.approx(played(["gut"] * 10).score)
    table = game.table()
    others = [title for title in table.columns if title.startswith("if ")]
    assert len(others) >= 2
    for title in others:
        slowly = [played([*choices[:step], title[3:]]).moves[-1].reward for step in range(10)]
        assert table[title].to_list() == slowly
    assert game.table(last=3).equals(table.tail(3))


def test_a_round_that_ends_early_is_compared_with_whole_rounds_of_other_play():
    grid = woulda.Problem.load("windy-grid")
    game = woulda.play(grid, seed=2, choices=[])
    game.choose(0)  # into the lava
    assert game.over
    assert game.same_luck()["following your gut"] == pytest.approx(rollout(grid, "natural", [0], 2).returns(1)[0])
    with pytest.raises(woulda.WouldaError, match="is over"):
        game.choose(0)


def test_the_best_policy_earns_the_counterfactual_optimum():
    game = woulda.play("greedy-casino", 2000, seed=0, choices=[0] * 2000)
    rates = {way: score / 2000 for way, score in game.same_luck().items()}
    assert [rates["following your gut"], rates["you"], rates["the best policy"]] == pytest.approx(
        [0.15, 0.3, 0.45], abs=0.035
    )
    assert len(game.report().splitlines()) < 80


@pytest.mark.parametrize("name", ["email", "parallel", "inventory", "treatment-regime", "contextual"])
def test_every_kind_of_finite_problem_can_be_played(name):
    assert name in catalogue_index.files()
    game = woulda.play(name, 3, seed=0, choices=[])
    for _ in range(3):
        assert isinstance(game.scene, str)
        game.choose(read_choice(game, game.labels[-1]))
    assert "On the very same luck" in game.report()


def test_labels_come_before_commands_and_may_be_shortened(monkeypatch):
    game = woulda.play(labelled("g", "quit", "Quick", "slow"), choices=[])
    assert [read_choice(game, text) for text in ("g", "QUIT", "quic", " s ")] == [0, 1, 2, 3]
    with pytest.raises(woulda.WouldaError, match="could be 'quit', 'Quick'"):
        read_choice(game, "qu")
    typing(monkeypatch, "quit", "q")
    assert [move.arm for move in woulda.play(game.problem).moves] == [1]


def test_interventions_are_typed_as_settings():
    game = woulda.play("pomis-2", choices=[])
    both = game.problem.arms.index(Z=0, X=1)
    assert {read_choice(game, text) for text in ("Z=0 X=1", "x = 1, z = 0", "do(Z=0, X=1)")} == {both}
    assert read_choice(game, "Nothing") == 0
    for text, message in {
        "X=2": "not a choice",
        "Y=1": "not a choice",
        "X=1 X=0": "twice",
        "X=1 Z": "Cannot read",
    }.items():
        with pytest.raises(woulda.WouldaError, match=message):
            read_choice(game, text)
    with pytest.raises(woulda.WouldaError, match="at most 1"):
        woulda.play(woulda.Problem.load("parallel", n=3), choices=["X1=1 X2=1"])


def test_a_label_cannot_steer_the_terminal(monkeypatch, capsys):
    typing(monkeypatch, "g", "nonsense", "b")
    woulda.play(labelled("\x1b[2Ja", "b"), seed=0)
    assert "\x1b" not in capsys.readouterr().out


@pytest.mark.parametrize(
    "arguments, message",
    [(["cbo-toy"], "continuous actions"), (["--rounds", "0"], "from 1 to"), (["greedy-casion"], "greedy-casino")],
)
def test_what_cannot_be_played_is_refused(cli, arguments, message):
    done = cli("play", *arguments)
    assert done.status == 2 and message in done.err


def budgeted():
    equations = {"cash": "categorical([0.3, 0.3, 0.4])", "X": "0", "Y": "X + bernoulli(0.5)"}
    scm = woulda.SCM(values={"X": [0, 1, 2]}, equations=equations)
    return woulda.Problem(scm, action="X", observe=["cash"], reward="Y", allowed="X <= cash")


def two_rooms():
    """The second decision has fewer values than the first, does not see `sign`, and may not add up to over 2."""
    equations = {
        "sign": "bernoulli(0.5)",
        "door": "0",
        "lamp": "bernoulli(0.5)",
        "box": "0",
        "Y": "door + 3 * (box == U) + lamp",
    }
    scm = woulda.SCM(noise={"U": "bernoulli(0.5)"}, values={"door": [0, 1, 2], "box": [0, 1]}, equations=equations)
    decisions = {"door": ["sign"], "box": ["door", "lamp"]}
    return woulda.Problem(scm, decisions=decisions, reward="Y", allowed={"box": "door + box <= 2"})


@pytest.mark.skipif(sys.platform == "win32", reason="needs a Unix terminal")
def test_a_terminal_names_each_decision_with_its_own_view_and_choices(tmp_path):
    pexpect = pytest.importorskip("pexpect")
    two_rooms().save(tmp_path / "rooms.toml")
    terminal = pexpect.spawn(PLAY[0], [*PLAY[1:], str(tmp_path / "rooms.toml")], encoding="utf-8", timeout=120)
    terminal.expect(r"decision 1 of 2: door\s+sign = \d\s+Choose door by typing one of '0', '1', '2', or g")
    terminal.sendline("2")
    terminal.expect(r"decision 2 of 2: box\s+door = 2, lamp = \d\s+Choose box by typing one of '0', or g")
    assert "You got" not in terminal.before
    for slip, reply in {"1": "'1' is ruled out here. Choose one of '0'", "2": "'2' is not a choice"}.items():
        terminal.sendline(slip)
        terminal.expect_exact(reply)
    terminal.sendline("g")
    ending = terminal.read()
    assert "The round is over." in ending and "the best policy that uses the gut" in ending
    assert "had you changed only that choice" in ending and "Hidden from you: 'U'" in ending


def test_what_another_decision_would_have_paid_is_what_playing_it_pays():
    problem = two_rooms()
    played = [1, 1, 2, 0, 0, 1]
    game = woulda.play(problem, 4, seed=5, choices=[*played, 1])
    table = game.table()
    assert table["you got"][-1] is None and table["decision"].to_list() == ["door", "box"] * 3 + ["door"]
    for place, written in enumerate(table["with each choice"][:-1]):
        paid = {}
        for arm in range(3):
            with contextlib.suppress(woulda.WouldaError):
                other = woulda.play(problem, 4, seed=5, choices=[*played[:place], arm, *played[place + 1 :]])
                paid[arm] = other.moves[place | 1].reward
        assert written == ", ".join(f"{arm}: {reward:g}" for arm, reward in paid.items())
    scores = game.same_luck()
    assert scores["always door = 1, box = 1, where allowed"] == woulda.play(problem, 3, seed=5, choices=[1] * 6).score
    best = rollout(problem, problem.optimum.policy_with_intent, [0] * 3, 5, Options(episode=np.arange(3)))
    assert scores["the best policy"] == best.returns(1).sum()


def test_a_game_offers_and_compares_only_what_is_allowed():
    game = woulda.play(budgeted(), 30, seed=0, choices=[])
    while not game.over:
        if 2 not in game.allowed:
            with pytest.raises(woulda.WouldaError, match="'2' is ruled out here"):
                game.choose(2)
        game.choose(game.allowed[-1])
    table = game.table()
    assert (table["you chose"].cast(int) == table["cash"]).all()
    assert (table["if 2"].is_null() == (table["cash"] < 2)).all()
    assert game.same_luck()["the best policy"] == game.score > game.same_luck()["always 2, where allowed"]


def test_pictures_of_one_action_refuse_decisions_and_masks():
    for draw in (woulda.animate, woulda.plot_confounding, woulda.plot_ladder):
        with pytest.raises(woulda.WouldaError, match=r"`replay`|one `action`|Name the action"):
            draw(two_rooms())
    with pytest.raises(woulda.WouldaError, match="no `allowed`"):
        woulda.plot_confounding(budgeted())
