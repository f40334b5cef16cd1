"""Figures and tables for print, curves of the interquartile mean, profiles, and the arrays for rliable."""

import io
import re
import shutil
import subprocess
from functools import cache

import matplotlib
import matplotlib.text
import numpy as np
import polars as pl
import pytest
from matplotlib.figure import Figure
from scipy import integrate, stats

import woulda
from woulda import WouldaError
from woulda._base import fonts
from woulda.experiments.results.aggregates import _resampled_weights, iqm_band, share_above

AGENTS = ["thompson", "natural", {"name": "thompson", "intent": True, "label": "aware"}]
PROBLEMS = ["greedy-casino", "inevitable-regret"]
REGRET = "counterfactual_regret"
LONG = [f"{'Thompson sampling WITH A WIDE PRIOR, ' * 4:.{48 + 11 * number}} {number}" for number in range(8)]


@cache
def race():
    return woulda.run(PROBLEMS, AGENTS, runs=12, steps=60, metrics={"first_arm": lambda step: step.action == 0})


def labelled(labels, steps=10):
    return woulda.run(PROBLEMS[0], [{"name": "natural", "label": each} for each in labels], runs=2, steps=steps)


def saved(figure, kind):
    file = io.BytesIO()
    figure.savefig(file, format=kind)
    return file.getvalue()


def test_two_calls_fill_a_figure_of_the_users():
    figure = Figure(figsize=(7, 3))
    left, right = figure.subplots(1, 2)
    look = {"labels": {"aware": "Ours", REGRET: "Regret", "unused": ""}, "colours": {"aware": "black"}}
    assert race().plot(problem=PROBLEMS[0], ax=left, xscale="log", agents=["aware", "natural"], **look) is figure
    race().plot("reward", PROBLEMS[1], ax=right, legend=False, **look)
    assert [text.get_text() for text in left.get_legend().texts] == ["Ours", "natural"]
    assert (left.get_xscale(), left.get_ylabel(), left.lines[0].get_color()) == ("log", "Regret", "black")
    assert 0 < left.get_xlim()[0] <= left.lines[0].get_xdata()[0] == 1
    assert left.lines[0].get_ydata()[-1] == pytest.approx(race().mean("aware", problem=PROBLEMS[0]))
    assert right.get_legend() is None and len(right.lines) == 3
    assert figure.get_size_inches().tolist() == [7, 3]


@pytest.mark.parametrize("whose", ["ours", "the user's", "a subfigure"])
def test_no_file_has_a_font_of_type_3(whose):
    before = dict(matplotlib.rcParams)
    own = Figure()
    ax = {"ours": None, "the user's": own.subplots, "a subfigure": lambda: own.subfigures(1, 1).subplots()}[whose]
    figure = race().plot(problem=PROBLEMS[0], ax=ax and ax(), labels={"aware": r"$\pi^*$"}, math=True)
    assert figure is own or not ax
    assert b"/Type3" not in (pdf := saved(figure, "pdf")) and b"/FontFile2" in pdf
    assert dict(matplotlib.rcParams) == before


def test_lines_that_share_a_colour_differ_in_their_dashes():
    lines = race().plot(problem=PROBLEMS[0], colours=dict.fromkeys(["thompson", "natural", "aware"], "k")).axes[0].lines
    assert len({str(line._unscaled_dash_pattern) for line in lines}) == 3


def test_mathematics_is_set_only_where_asked_for():
    def formulas(**options):
        figure = race().plot(problem=PROBLEMS[0], labels={"aware": "$x_1$", REGRET: "$R_t$"}, **options)
        texts = {text.get_text() for text in figure.findobj(matplotlib.text.Text)}
        return set(filter(matplotlib.cbook.is_math_text, texts))

    assert (formulas(), formulas(math=True)) == (set(), {"$x_1$", "$R_t$"})


@pytest.mark.parametrize("layout", ["ours", "constrained", None])
def test_long_labels_never_cover_the_plot(layout):
    results = labelled(LONG)
    if layout == "ours":
        figure = results.plot()
    else:
        figure = Figure(figsize=(7, 2.6), layout=layout)
        for axes in figure.subplots(1, 2):
            results.plot(ax=axes)
    figure.draw_without_rendering()
    (legend,) = figure.legends
    box = legend.get_window_extent()
    assert [text.get_text().split() for text in legend.texts] == [label.split() for label in LONG]
    assert box.x0 >= 0 and box.x1 <= figure.bbox.x1 and (box.y0 >= 0 or layout is None)
    for axes in figure.axes:
        assert box.y1 <= axes.get_tightbbox().y0 and axes.bbox.height > 1.7 * figure.dpi
    if layout is None:
        assert float(re.search(rb'height="([\d.]+)pt', saved(figure, "svg"))[1]) > 72 * (2.2 + box.height / figure.dpi)


@pytest.mark.filterwarnings("error")
def test_chinese_is_drawn_with_a_font_that_has_it(caplog):
    if not fonts._family_with("汤"):
        pytest.skip("no installed font has Chinese characters")
    figure = labelled(["汤普森", "随机"]).plot()
    figure.draw_without_rendering()  # which warns of each box
    assert b"/Type3" not in saved(figure, "pdf")
    assert not caplog.records


def test_a_character_that_no_font_has_is_left_to_the_browser_or_reported(caplog, monkeypatch):
    monkeypatch.setattr(fonts, "_family_with", lambda char: None)
    figure = labelled(["汤普森"]).plot()
    assert ">汤普森<" in saved(figure, "svg").decode() and not caplog.records
    saved(figure, "png")
    assert "No installed font has '汤'" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "iqr"}, "Did you mean 'iqm'"),
        ({"xscale": "logarithmic"}, "xscale cannot be"),
        ({"labels": {"thomson": "TS"}}, "Did you mean 'thompson'"),
        ({"labels": {"aware": "thompson"}}, "would name two lines"),
        ({"labels": {"aware": r"$\frac$"}, "math": True}, "Cannot set the mathematics"),
        ({"colours": {"aware": "blak"}}, "The colour of 'aware'"),
        ({"colours": ["red"]}, "must be a dict"),
        ({"agents": ["ucb"]}, "no agent 'ucb'"),
        ({"ax": Figure().subplots()}, "1 axes, but 2 panels"),
        ({"ax": Figure()}, "ax must be"),
        ({"metric": "interventional_regret", "yscale": "log"}, "yscale='symlog'"),
        ({"kind": "profile", "against": "step"}, "Remove `against`"),
        ({"kind": "profile", "normalise": {PROBLEMS[0]: (9, 0)}}, "become 0 and 1 on 'inevitable-regret'"),
    ],
)
def test_a_wrong_option_names_its_remedy(options, message):
    with pytest.raises(WouldaError, match=message):
        race().plot(**options)


def test_the_best_is_bold_in_the_metrics_own_direction_and_so_are_its_ties():
    assert race().wide().bold == race().wide("reward").bold == {(0, "aware"), (1, "aware")}
    assert race().wide(better="higher").bold == {(0, "natural"), (1, "natural")}
    assert not race().wide("first_arm").bold
    lowest = min(["thompson", "natural", "aware"], key=lambda agent: race().mean(agent, "first_arm", PROBLEMS[1]))
    assert race().wide("first_arm", PROBLEMS[1], better="lower").bold == {(0, lowest)}
    assert labelled(["a", "b"]).wide().bold == {(0, "a"), (0, "b")}
    table = race().wide(problem=PROBLEMS[::-1], agents=["aware", "natural"]).frame
    assert (table.columns, table["problem"].to_list()) == (["problem", "aware", "natural"], PROBLEMS[::-1])


def test_a_wide_table_is_exported_with_its_labels_as_text(tmp_path):
    labels = {"aware": "$c_1$ & 5%", "natural": "**[a]|b", PROBLEMS[0]: r"[\input{x}"}
    for math in (False, True):
        for suffix in ("tex", "md", "csv"):
            race().export(tmp_path / f"{math}.{suffix}", race().wide(labels=labels, math=math))
    latex, markdown = ((tmp_path / f"False.{suffix}").read_text(encoding="utf-8") for suffix in ("tex", "md"))
    assert r"\$c\_1\$ \& 5\%" in latex and r"$c_1$ \& 5\%" in (tmp_path / "True.tex").read_text(encoding="utf-8")
    assert len(re.findall(r"\\textbf\{[\d.]+ \$\\pm\$ [\d.]+\} \\\\", latex)) == latex.count("textbf") == 2
    assert r"\*\*\[a\]\|b" in markdown and len(re.findall(r"\*\*[\d.]+ ± [\d.]+\*\* \|\n", markdown)) == 2
    assert pl.read_csv(tmp_path / "True.csv").shape == (2, 4)
    if shutil.which("pdflatex") and subprocess.run(["kpsewhich", "booktabs.sty"], capture_output=True).stdout:
        page = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{False}\input{True}\end{document}"
        done = subprocess.run(["pdflatex", "-halt-on-error", page], cwd=tmp_path, capture_output=True, input=b"")
        assert done.returncode == 0, done.stdout


def test_a_resample_is_weighed_as_its_own_interquartile_mean():
    ordered = np.sort(np.random.default_rng(0).lognormal(size=11))
    draws = np.random.default_rng(11).multinomial(11, np.full(11, 1 / 11), size=50)
    slow = [stats.trim_mean(ordered.repeat(counts), 0.25) for counts in draws]
    np.testing.assert_allclose(_resampled_weights(11)[:50] @ ordered, slow)


@pytest.mark.parametrize(("runs", "least"), [(3, 0.8), (5, 0.9), (10, 0.92), (40, 0.92), (600, 0.92)])
@pytest.mark.parametrize("law", [stats.norm(), stats.lognorm(1.5), stats.cauchy(), stats.beta(0.3, 0.3)])
def test_the_band_of_the_interquartile_mean_covers_it(law, runs, least):
    truth = 2 * integrate.quad(law.ppf, 0.25, 0.75)[0]
    band = iqm_band(np.arange(600), law.rvs((runs, 600), random_state=runs))
    assert least <= ((band.low <= truth) & (truth <= band.high)).mean() <= 0.995


@pytest.mark.parametrize("shared", [0, 0.7, 1])
@pytest.mark.parametrize(("runs", "problems"), [(10, 1), (5, 4), (30, 4)])
def test_the_band_of_a_profile_covers_it_whatever_noise_the_problems_share(runs, problems, shared):
    rng, means, x = np.random.default_rng(runs), np.linspace(0, 1, problems), np.array([-1.0, 0.5, 1.5])
    truth = stats.norm.sf(x[:, None] - means).mean(axis=1)
    noise = shared * rng.normal(size=(300, runs, 1)) + (1 - shared**2) ** 0.5 * rng.normal(size=(300, runs, problems))
    bands = [share_above(x, means + each) for each in noise]
    assert np.mean([(band.low <= truth) & (truth <= band.high) for band in bands], axis=0).min() > 0.9


def test_the_curve_of_the_interquartile_mean_is_that_of_the_runs():
    curves = race().spread(by="step").filter(problem=PROBLEMS[0], agent="aware")
    runs = race().scores(problem=PROBLEMS[0], steps=curves["step"].to_list())["aware"][:, 0]
    np.testing.assert_allclose(curves["iqm"], stats.trim_mean(runs, 0.25))
    assert curves["iqm"][-1] == pytest.approx(race().spread().filter(problem=PROBLEMS[0], agent="aware")["iqm"][0])
    line = race().plot(problem=PROBLEMS[0], kind="iqm", agents=["aware"]).axes[0].lines[0]
    np.testing.assert_array_equal(line.get_xydata(), curves.select("step", "iqm"))


def test_curves_by_episode_and_of_evaluations_are_drawn_where_they_are_known():
    results = woulda.run("random-mdp", ["q-learning"], runs=4, steps=100, evaluate_every=25)
    for kind in "mean", "iqm":
        (axes,) = results.plot("episode_return", against="episode", kind=kind).axes
        assert (axes.get_xlabel(), axes.lines[0].get_xdata()[[0, -1]].tolist()) == ("episode", [1, 20])
        assert results.plot("final_return", kind=kind).axes[0].lines[0].get_xdata().tolist() == [25, 50, 75, 100]
    assert results.spread("episode_return", by="episode")["episode"].max() == 20
    with pytest.raises(WouldaError, match="no final_return at step 30"):
        results.scores("final_return", steps=[30])


def test_scores_and_profiles_are_those_of_the_runs():
    scores, rows = race().scores(), race().per_run().filter(metric=REGRET, agent="aware")
    np.testing.assert_array_equal(scores["aware"].T, [rows.filter(problem=each)["value"] for each in PROBLEMS])
    profile = race().profile(thresholds=[3.1, 8.9], agents=["aware"])
    np.testing.assert_allclose(profile["share"], [(scores["aware"] < x).mean() for x in (3.1, 8.9)])
    anchors = {PROBLEMS[0]: (18, 0), PROBLEMS[1]: (9, 0)}
    normalised = race().scores(normalise=anchors)["aware"]
    np.testing.assert_allclose(normalised, 1 - scores["aware"] / [18, 9])
    profile = race().profile(normalise=anchors, agents=["aware"])
    np.testing.assert_allclose(profile["share"], [(normalised > x).mean() for x in profile["threshold"]])
    assert (profile["share"][0], profile["share"][-1]) == (1, 0)
    line = race().plot(kind="profile", normalise=anchors, agents=["aware"]).axes[0].lines[0]
    np.testing.assert_array_equal(line.get_xydata(), profile.select("threshold", "share"))


def test_an_agent_that_lacks_a_problem_has_a_dash_and_no_array():
    results = woulda.run([PROBLEMS[0], "pomis-2"], ["thompson", "causal-thompson"], runs=2, steps=5)
    assert results.wide().frame["causal-thompson"][1] == "–"
    with pytest.raises(WouldaError, match="did not play 'pomis-2'"):
        results.scores()


def test_greek_letters_and_signs_suit_pdflatex(tmp_path):
    race().export(tmp_path / "table.tex", race().wide(labels={"aware": "ε-greedy, Λ₁ ≤ $λx$"}, math=True))
    latex = (tmp_path / "table.tex").read_text(encoding="utf-8")
    assert latex.isascii()
    assert r"\ensuremath{\varepsilon}-greedy, \ensuremath{\Lambda}" in latex and r"$\ensuremath{\lambda}x$" in latex


def test_postscript_has_pale_bands(caplog):
    figure = race().plot(problem=PROBLEMS[0], agents=["aware"], colours={"aware": "black"})
    assert b"0.82 setgray" in saved(figure, "eps") and "transparency" not in caplog.text
    assert figure.axes[0].collections[0].get_facecolor().tolist() == [[0, 0, 0, 0.18]]
