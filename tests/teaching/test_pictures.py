"""The ladder, the confounding sweep, animations and charts, and how things show themselves in notebooks."""

import numpy as np
import pytest
from PIL import Image

import woulda
from woulda.envs.rollout import rollout
from woulda.envs.simulator import Options


def heights(axes):
    return [bar.get_height() for bar in axes.patches]


def test_the_ladder_shows_the_three_rungs_of_the_casino():
    see, do, imagine = woulda.plot_ladder("greedy-casino").axes
    assert heights(see) + heights(do) + heights(imagine) == pytest.approx(
        [0.15, 0.15, 0.3, 0.3, 0.15, 0.45, 0.45, 0.15]
    )


def test_the_ladder_reverses_simpsons_paradox():
    see, do, _ = woulda.plot_ladder("simpson", "treatment", "recovery").axes
    assert heights(see) == pytest.approx([273 / 350, 289 / 350])
    assert heights(do)[0] == pytest.approx((81 / 87 * 357 + 192 / 263 * 343) / 700)


def test_the_ladder_takes_labels_and_odd_names_and_leaves_a_gap_for_what_is_never_chosen():
    scm = woulda.SCM(
        values={"my $dose$": ["none", "it's high"], "Y": ["ill", "well"]},
        equations={"my $dose$": "bernoulli(0)", "Y": "bernoulli(0.2 if `my $dose$` == 'none' else 0.7)"},
    )
    figure = woulda.plot_ladder(scm, "my $dose$", "Y = well")
    np.testing.assert_allclose(heights(figure.axes[0]) + heights(figure.axes[1]), [0.2, np.nan, 0.2, 0.7])
    assert figure._repr_png_().startswith(b"\x89PNG")
    with pytest.raises(woulda.WouldaError, match="Write 'Y="):
        woulda.plot_ladder(scm, "my $dose$", "Y")


@pytest.mark.parametrize(
    "draw, message",
    [
        (lambda: woulda.plot_ladder("simpson"), "Name the action"),
        (lambda: woulda.plot_ladder("simpson", "treatmnet", "recovery"), "Did you mean 'treatment'"),
        (lambda: woulda.plot_ladder("linear-pair", "C", "E"), "at most 8 values"),
        (lambda: woulda.plot_ladder("medical"), "unroll"),
        (lambda: woulda.plot_confounding("pomis-2"), "no finite natural action"),
        (lambda: woulda.plot_confounding("greedy-casino", parameter="power"), "power"),
        (lambda: woulda.animate("greedy-casino"), "single step"),
        (lambda: woulda.animate("medical", steps=10**6), "from 1 to 500"),
        (lambda: woulda.chart([1, 2], {"a": [1]}), "has 1 values"),
    ],
)
def test_what_cannot_be_drawn_is_refused(draw, message):
    with pytest.raises(woulda.WouldaError, match=message):
        draw()


def test_confounding_biases_the_logs_and_costs_a_blind_agent_in_proportion():
    estimates, regret = woulda.plot_confounding(
        "greedy-casino", ["natural"], values=[1, 0, 0.5], runs=2, steps=100
    ).axes
    truth, logs = estimates.lines[:2]
    assert truth.get_ydata() == pytest.approx([0.3, 0.3, 0.3])
    assert logs.get_ydata() == pytest.approx([0.3, 0.225, 0.15])
    assert regret.lines[0].get_ydata() == pytest.approx([0, 15, 30])


def test_the_sweep_of_a_sequential_problem_is_unbiased_only_without_confounding():
    estimates, _ = woulda.plot_confounding("medical", ["random"], values=[0, 1], runs=2, steps=10).axes
    truth, logs = (line.get_ydata() for line in estimates.lines)
    assert logs[0] == pytest.approx(truth[0], abs=0.1)
    assert logs[1] == pytest.approx(woulda.Problem.load("medical").optimum.observational, abs=0.1)


@pytest.mark.parametrize("drawn_by", ["picture", "text", None])
def test_an_animation_is_the_simulated_episode_and_saves_as_a_gif(tmp_path, drawn_by):
    grid = woulda.Problem.load("windy-grid")
    hooks = woulda.Hooks(**{drawn_by: getattr(grid.hooks, drawn_by)} if drawn_by else {})
    film = woulda.animate(woulda.Problem(grid.scm, hooks=hooks, **grid.roles.model_dump()), "uniform", seed=4, steps=6)
    episode = rollout(grid, "uniform", [0], 4, Options(time_limit=6))
    assert film.score == pytest.approx(episode.returns(1)[0])
    film.save(tmp_path / "walk.GIF")
    with Image.open(tmp_path / "walk.GIF") as saved:
        assert saved.n_frames == len(episode.episode) + 1
    with pytest.raises(woulda.WouldaError, match=r"\.gif"):
        film.save(tmp_path / "walk.mp4")


def test_a_trained_agent_can_be_animated():
    grid = woulda.Problem.load("windy-grid", map="S.G", winds=[0, 0, 0, 0, 1])
    agent = woulda.train(grid, "ucbvi", steps=500)
    film = woulda.animate(grid, agent.recommend, seed=0)
    assert film.score == pytest.approx(-0.2)


def test_a_chart_draws_bars_for_labels_and_lines_for_numbers():
    assert heights(woulda.chart(["a", "b"], {"one": [1, 2], "two": [3, 4]}).axes[0]) == [1, 2, 3, 4]
    line, rule = woulda.chart([0, 1], {"$": [5, 6]}, mark=0.5, title="$_$").axes[0].lines
    assert (list(line.get_ydata()), rule.get_xdata()[0]) == ([5, 6], 0.5)


def test_things_show_themselves_in_jupyter_and_in_marimo():
    mo, formatters = pytest.importorskip("marimo"), pytest.importorskip("IPython.core.formatters")
    scm = woulda.SCM(name="<b>", equations={"X": "bernoulli(0.5)", "<i>": "X"})
    problem = woulda.Problem(scm, action="X", reward="<i>".join("``"))
    shown = [scm, problem, scm.graph, scm.graph.draw(highlight="X"), woulda.run(problem, ["random"], runs=2, steps=5)]
    for thing in [*shown, woulda.animate("windy-grid", seed=0, steps=2)]:
        for markup in (formatters.DisplayFormatter().format(thing)[0]["text/html"], mo.as_html(thing).text):
            assert "<svg" in markup or "<img" in markup
            assert "<b>" not in markup and "<i>" not in markup
