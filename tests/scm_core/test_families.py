"""The families of laws and the functions on lists, against SciPy, closed forms and quadrature."""

import copy
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sample_noise import sample_noise
from scipy import integrate, stats

from woulda import SCM, WouldaError
from woulda.scm_core.kernels import Routine, compile_system
from woulda.scm_core.language.evaluator import Evaluator
from woulda.scm_core.language.parser import parse
from woulda.scm_core.spans import Spans

CONTINUOUS = {  # the law of Y at each X
    "exponential(1 + X)": lambda x: stats.expon(scale=1 + x),
    "gamma(0.5 + 2 * X, 3)": lambda x: stats.gamma(0.5 + 2 * x, scale=3),
    "beta(0.5 + X, 2)": lambda x: stats.beta(0.5 + x, 2),
    "lognormal(X, 0.5 + X)": lambda x: stats.lognorm(0.5 + x, scale=np.exp(x)),
    "laplace(X, 2 - X)": lambda x: stats.laplace(x, 2 - x),
    "student_t(3 + X, X, 2)": lambda x: stats.t(3 + x, x, 2),
    "pareto(3 + X, 0.5)": lambda x: stats.pareto(3 + x, scale=0.5),
}
COUNTS = {
    "poisson(2 + 3 * X)": lambda x: stats.poisson(2 + 3 * x),
    "binomial(8 + 4 * X, 0.3 + 0.2 * X)": lambda x: stats.binom(8 + 4 * x, 0.3 + 0.2 * x),
    "binomial(2000, 0.001 + 0.002 * X)": lambda x: stats.binom(2000, 0.001 + 0.002 * x),
}
LAWS = CONTINUOUS | COUNTS
EXTREMES = {
    **{f"poisson({rate})": stats.poisson(rate) for rate in (1e-9, 0.5, 15.9, 16, 200, 2e5)},
    **{f"binomial({n}, {p})": stats.binom(n, p) for n in (7, 60, 10**6) for p in (1e-5, 0.3, 0.89, 0.99999)},
    **{f"gamma({shape}, 2)": stats.gamma(shape, scale=2) for shape in (0.01, 1, 1e5)},
    **{f"beta({a}, {b})": stats.beta(a, b) for a, b in [(0.1, 0.1), (1, 1), (2, 5000), (300, 0.5)]},
    **{f"student_t({df})": stats.t(df) for df in (0.5, 1, 1e6)},
    **{f"pareto({shape})": stats.pareto(shape) for shape in (0.2, 100)},
    **{text.replace("X", "1"): law(1) for text, law in CONTINUOUS.items()},
}


def model(text, cause="bernoulli(0.4)", **more):
    return SCM(equations={"X": cause, "Y": text, **more})


def on_noise(scm, noise, rows):
    """Y by the kernel and by the evaluator, with no tables."""
    routine = Routine(type(scm.network).of_nodes({}), scm.system, scm.probe, variables=["Y"])
    compiled = compile_system(routine)
    assert not compiled.calls_python
    frame = compiled.frame_reading(rows, noise)
    frame.load_noise(rows)
    frame.run(rows)
    return frame.read("Y"), Evaluator({}, rows, noise).result(scm.system.equations["Y"])


def near(answer, expected):
    return answer.value == pytest.approx(expected, abs=4 * answer.stderr + 1e-9)


@pytest.mark.parametrize("text", EXTREMES)
def test_quantiles_are_scipys_far_into_both_tails(text):
    law = EXTREMES[text]
    z = np.linspace(-7, 7, 400) + 1e-3
    u = stats.norm.cdf(z)
    is_count = text.startswith(("poisson", "binomial"))
    for found in on_noise(
        SCM(equations={"Y": text}), lambda site, kind, shape: (u if is_count else z).reshape(-1, *shape), 400
    ):
        if is_count:
            assert found.dtype.kind == "i"
            assert ((law.cdf(found - 1) <= u + 1e-15) & (u < law.cdf(found) + 1e-15)).all()
        else:
            expected = np.where(z < 0, law.ppf(u), law.isf(stats.norm.sf(z)))
            assert found == pytest.approx(expected, rel=1e-9, abs=1e-11 * (expected.min() < 0) + 1e-300)


@pytest.mark.parametrize("rate", [1e6, 1e9])
def test_the_far_tail_of_a_large_poisson_law_is_the_sum_of_its_terms(rate):
    """SciPy's own `sf` is off there, by 70% at the larger rate."""
    counts = rate + np.arange(4 * int(rate**0.5), 10 * int(rate**0.5))
    above = np.cumsum(stats.poisson.pmf(counts, rate)[::-1])[::-1]
    picked = np.searchsorted(-above, -np.array([1e-5, 1e-6, 1e-8]))
    u = 1 - (above[picked] + above[picked + 1]) / 2
    for found in on_noise(SCM(equations={"Y": f"poisson({rate})"}), lambda site, kind, shape: u.reshape(-1, *shape), 3):
        assert found.tolist() == counts[picked].tolist()


@pytest.mark.parametrize("text", ["poisson(exp(9 * X - 1))", "binomial(floor(exp(8 * X)), uniform(0, 1) ** 2)"])
def test_the_kernels_shortcut_to_a_count_is_exact(text):
    scm, values = model(text, "uniform(0, 1)"), {}
    scm.system.run(values, 50_000, sample_noise(1, 50_000))
    assert np.array_equal(scm.sample(50_000, seed=1)["Y"], values["Y"])


@pytest.mark.parametrize("text", LAWS)
def test_a_draw_keeps_its_rank_and_ignores_its_batch(text):
    scm = model(text)
    untreated, treated = (scm.do(X=x).sample(2000, seed=0)["Y"].to_numpy() for x in (0, 1))
    assert (np.diff(treated[np.lexsort([treated, untreated])]) >= 0).all()
    assert treated.mean() == pytest.approx(LAWS[text](1).mean(), abs=4 * LAWS[text](1).std() / 2000**0.5)
    assert scm.sample(2000, seed=0).head(3).equals(scm.sample(3, seed=0))


@pytest.mark.parametrize("text", LAWS)
def test_means_are_exact(text):
    means = [LAWS[text](x).mean() for x in (0, 1)]
    scm = model(text, price="lognormal(0, 1)", Z="price * Y + normal(1, 1)")
    expected = {
        "E[Y]": 0.6 * means[0] + 0.4 * means[1],
        "E[Y | do(X=1)]": means[1],
        "E[Z[X=1] - Z[X=0] | X=1]": np.exp(0.5) * (means[1] - means[0]),
        "E[price + gamma(price, 3) | X=0, price=2]": 8,
    }
    for query, value in expected.items():
        answer = scm.query(query)
        assert (answer.value, answer.stderr) == (pytest.approx(value), 0)


def test_means_pass_through_parameters_only_where_they_are_linear():
    scm = SCM(equations={"G": "gamma(2, 1.5)", "N": "poisson(G)", "loss": "gamma(N, 2)", "B": "beta(G, 1)"})
    assert (scm.query("E[loss]").value, scm.query("E[loss]").stderr) == (pytest.approx(6), 0)
    assert near(scm.query("E[G * N]", samples=20_000), 13.5)
    assert near(scm.query("E[N * N]", samples=20_000), 16.5)
    assert near(scm.query("E[B]", samples=20_000), stats.gamma(2, scale=1.5).expect(lambda g: g / (g + 1)))
    assert near(scm.query("E[G | N=4]", samples=20_000), 3.6)
    assert near(scm.query("P(N=0 | loss=0)", samples=5000), 1)


@pytest.mark.parametrize("text", CONTINUOUS)
def test_evidence_on_a_continuous_draw_fixes_its_rank(text):
    before, after = CONTINUOUS[text](0), CONTINUOUS[text](1)
    scm = model(text)
    for tail in (0.3, 1e-20) if "beta" not in text else (0.3, 1e-9):
        answer = scm.query(f"E[Y[X=1] | X=0, Y={float(before.isf(tail))!r}]")
        assert (answer.value, answer.stderr) == (pytest.approx(after.isf(tail)), 0)
    assert near(scm.query("P(X=1 | Y=0.7)", samples=5000), 1 / (1 + 1.5 * before.pdf(0.7) / after.pdf(0.7)))


@pytest.mark.parametrize("text", CONTINUOUS)
def test_evidence_downstream_of_a_continuous_draw(text):
    before, after = CONTINUOUS[text](0), CONTINUOUS[text](1)
    u = np.linspace(0, 1, 4001)[1:-1]
    weight = stats.norm.pdf(1.5 - before.ppf(u))
    expected = integrate.trapezoid(weight * np.tanh(after.ppf(u))) / integrate.trapezoid(weight)
    answer = model(text, Z="Y + normal(0, 1)").query("E[tanh(Y[X=1]) | X=0, Z=1.5]", samples=5000)
    assert near(answer, expected)


def test_a_value_that_was_rounded_to_an_end_has_the_probability_of_that():
    odds = 0.4 / 0.6 * stats.beta(0.1, 0.2).cdf(2.0**-54) / stats.beta(0.2, 0.2).cdf(2.0**-54)
    assert near(model("beta(0.2, 0.2 - 0.1 * X)").query("P(X=0 | Y=1)", samples=5000), 1 / (1 + odds))


@pytest.mark.parametrize("text", COUNTS)
@pytest.mark.parametrize("cause", ["bernoulli(0.4)", "normal(0, 1) > 0.253347103"])
def test_counts_have_their_probabilities_and_counterfactuals(text, cause):
    before, after = COUNTS[text](0), COUNTS[text](1)
    scm = model(text, cause, Z="min(10 - 2 * Y, 6)")
    counts = np.arange(60)

    def counterfactual(first, last):
        shared = np.minimum(after.cdf(counts), before.cdf(last)) - np.maximum(
            after.cdf(counts - 1), before.cdf(first - 1)
        )
        return np.average(counts, weights=shared.clip(0))

    expected = {
        "P(Y=3)": 0.6 * before.pmf(3) + 0.4 * after.pmf(3),
        "P(X=1 | Y=3)": 1 / (1 + 1.5 * before.pmf(3) / after.pmf(3)),
        "E[Y[X=1] | X=0, Y=3]": counterfactual(3, 3),
        "E[Y[X=1] | X=0, Z=2]": counterfactual(4, 4),
        "E[Y[X=1] | X=0, Z=6]": counterfactual(0, 2),
    }
    for query, value in expected.items():
        answer = scm.query(query, samples=2000)
        assert near(answer, value)
        assert (answer.stderr == 0) == cause.startswith("bernoulli")


def test_counts_far_up_their_tails_are_exact_or_refused():
    scm = model("poisson(2 + 3 * X)", Z="Y + normal(0, 1) ** 2", B="binomial(100, 0.1)")
    assert scm.query("E[Y[X=1] | X=1, Y=60]").value == 60
    assert scm.query("P(Y=60 | X=1)").value == pytest.approx(stats.poisson(5).pmf(60), rel=1e-9, abs=0)
    assert scm.query("E[10 ** Y | X=0]").value == pytest.approx(np.exp(18))
    assert min(scm.query("P(Y)").value.values()) >= 1e-16
    with pytest.raises(WouldaError, match="so unlikely that no draw gives it"):
        scm.query("E[Z * B | B=90]", samples=1000)


def test_what_is_finite():
    scm = SCM(
        equations={
            "B": "binomial(4, 0.5)",
            "F": "floor(B / 3) + round(B / 2)",
            "A": "argmax([normal(0, 1), B, 2])",
            "C": "binomial(B, beta(2, 2))",
            "N": "poisson(B)",
        }
    )
    found = {name: values.tolist() for name, values in scm.network.values.items()}
    assert found == {"B": [0, 1, 2, 3, 4], "F": [0, 1, 3], "A": [0, 1, 2], "C": [0, 1, 2, 3, 4]}
    assert scm.network.covers(["F"])


@pytest.mark.parametrize(
    ("text", "query", "message"),
    [
        ("pareto(1)", "E[Y]", "mean may not exist"),
        ("student_t(1 + X)", "E[Y]", "mean may not exist"),
        ("student_t(1)", "E[Y | Y > 0]", "mean may not exist"),
        ("student_t(2) ** 2", "E[Y]", "mean may not exist"),
        ("exp(student_t(30))", "E[Y]", "mean may not exist"),
        ("pareto(1.5)", "E[Y * Y]", "mean may not exist"),
        ("poisson(pareto(0.9))", "E[Y]", "mean may not exist"),
        ("pareto(uniform(0.5, 3))", "E[Y]", "mean may not exist"),
        ("student_t(2)", "Var[Y]", "variance may not exist"),
        ("student_t(4)", "Var[Y]", "no standard error"),
        ("abs(student_t(2))", "E[Y]", "no standard error"),
    ],
)
def test_heavy_tails_are_refused(text, query, message):
    with pytest.raises(WouldaError, match=message):
        model(text).query(query, samples=500)


@pytest.mark.parametrize(
    ("text", "query", "expected"),
    [
        ("student_t(1 + X, 3)", "E[Y | X=1]", 3),
        ("pareto([0.5, 1.5][X])", "E[Y | do(X=1)]", 3),
        ("pareto(1.5) * pareto(1.5)", "E[Y]", 9),
        ("pareto(1)", "E[min(Y, 10)]", 1 + np.log(10)),
        ("pareto(1)", "E[Y | Y < 10]", np.log(10) / 0.9),
        ("pareto(0.5)", "E[log(Y)]", 2),
        ("student_t(1)", "P(Y > 1)", 0.25),
        ("X + student_t(1)", "E[Y[X=1] | X=0, Y=50]", 51),
    ],
)
def test_heavy_tails_leave_some_answers(text, query, expected):
    assert near(model(text).query(query, samples=5000), expected)


@st.composite
def bounded(draw, depth=3):
    leaves = ["X", "2", "-0.5", "uniform(-1, 2)", "beta(1, 2)", "pareto(3, 2)", "binomial(3, 0.5)", "laplace(0, 1)"]
    forms = ["({} + {})", "({} * {})", "({} / {})", "({} // 2)", "({} % {})", "-{}", "abs({})", "min({}, {})"]
    forms += ["({} ** 2)", "(abs({}) ** {})", "tanh({})", "floor({})", "({} if {} else {})", "clip({}, {}, {})"]
    forms += ["({} and {})", "dot([{}, 1], [2, {}])", "gamma(2, {})", "poisson({})", "[{}, {}][X]", "sqrt({})"]
    if not draw(st.integers(0, depth)):
        return draw(st.sampled_from(leaves))
    form = draw(st.sampled_from(forms))
    return form.format(*(draw(bounded(depth - 1)) for _ in range(form.count("{}"))))


@settings(max_examples=200)
@given(bounded())
def test_a_span_holds_every_value(text):
    expr = parse(text, "Y")
    evaluator = Evaluator({"X": np.arange(200) % 2}, 200, sample_noise(0, 200), lenient=True)
    values = evaluator.result(expr)[evaluator.faulty == 0]
    span = Spans(model("1").system).of(expr)
    assert ((values >= span.low - 1e-9) & (values <= span.high + 1e-9)).all()
    assert not span.is_whole or (values % 1 == 0).all()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("poisson(X)", "poisson gets rate = -1"),
        ("binomial(2.25 + 0.75 * X, 0.5)", "binomial gets n = 1.5"),
        ("binomial(3, X / 2)", "binomial gets p = -0.5"),
        ("gamma(X, 1)", "gamma gets shape = -1"),
        ("beta(1, X)", "beta gets b = -1"),
        ("exponential(X)", "exponential gets scale = -1"),
        ("lognormal(0, X)", "lognormal gets sigma = -1"),
        ("laplace(0, X)", "laplace gets scale = -1"),
        ("student_t(3, 0, X)", "student_t gets scale = -1"),
        ("pareto(3, X)", "pareto gets scale = -1"),
        ("bernoulli(X) * exponential(1)", "bernoulli gets"),
    ],
)
def test_a_parameter_out_of_its_domain_names_its_equation(text, message):
    scm = model(text, "-1 if uniform(0, 1) > 0.999 else 1")
    for ask in (lambda: scm.sample(20_000, seed=0), lambda: scm.query("E[Y | do(X=-1)]")):
        with pytest.raises(WouldaError, match=f"In the equation of Y: {message}"):
            ask()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[floor(-1.5), round(2.5), round(3.5), round(-0.6), floor(3)]", [-2, 2, 4, -1, 3]),
        ("[round(3.14159, 2), round(1250, -2)]", [3.14, 1200]),
        ("[sum(v), sum([1]), argmax(v), argmax([2, 7, 7]), dot(v, v)]", [6, 1, 0, 1, 14]),
        ("sum([v, v]) + sum(m)", [11, 9, 13]),
        ("dot(m, v)", [11, 29]),
        ("dot([1, 2], m)", [9, 12, 15]),
        ("dot(m, [[1, 0], [0, 1], [1, 1]])", [[4, 5], [10, 11]]),
        (
            "[gamma(shape=0, scale=1), sum(gamma(2, 0, shape=[3])), pareto(2, scale=0), binomial(5, 1), poisson(0)]",
            [0, 0, 0, 5, 0],
        ),
    ],
)
@pytest.mark.parametrize("one", ["1", "normal(1, 0)"])
def test_values(text, expected, one):
    scm = SCM(equations={"v": f"[3, 1, 2] * {one}", "m": f"[[1, 2, 3], [4, 5, 6]] * {one}", "Y": text})
    assert scm.probe["Y"][0].tolist() == expected
    assert scm.sample(1, seed=0)["Y"].to_list() == [expected]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sum(X)", "sum gets a single number"),
        ("sum(X, X)", r"Write sum\(xs\)"),
        ("dot([X, 1], [1, 2, 3])", "dot gets lists of the shapes"),
        ("argmax([[X, 1], [2, 3]])", "argmax gets a table"),
        ("student_t()", r"Write student_t\(df, loc=0, scale=1\)"),
        ("floor(exp(1000 + X))", "has no finite value"),
    ],
)
def test_slips(text, message):
    with pytest.raises(WouldaError, match=message):
        model(text)


def test_the_new_words_are_still_names(tmp_path):
    scm = SCM(
        constants={"beta": 2, "round": 1},
        initial={"sum": "0"},
        equations={"gamma": "gamma(shape=beta, scale=round)", "sum": "sum([prev(sum), gamma, beta * beta(2, 3)])"},
    )
    scm.save(tmp_path / "words.toml")
    unrolled = SCM.load(tmp_path / "words.toml").unroll(3)
    assert unrolled.query("E[sum_2]").value == pytest.approx(3 * 2.8)
    assert unrolled.query("E[sum_2 | do(gamma_0=gamma(1, 1))]").value == pytest.approx(3 * 2.8 - 1)
    assert str(scm.unroll(1).graph) == str(SCM.load(tmp_path / "words.toml").unroll(1).graph)


def test_a_linear_model_written_with_dot_keeps_its_closed_form():
    scm = SCM(constants={"w": [2, 3]}, equations={"U": "normal(0, 1)", "V": "normal(1, 1)", "Y": "dot(w, [U, V])"})
    assert (scm.query("E[U | Y=1]").value, scm.query("E[U | Y=1]").stderr) == (pytest.approx(-4 / 13), 0)


def test_a_copy_of_a_frame_finds_the_quantiles_again():
    scm = model("gamma(2, 1)")
    frame = compile_system(Routine(scm.network, scm.system, scm.probe, variables=["Y"])).frame(5, 0, "test")
    stale = copy.deepcopy(frame)
    stale.registers[frame.compiled.registers.quantiles_at] = 0
    loaded = pickle.loads(pickle.dumps(stale))
    for each in (frame, loaded):
        each.run(5)
    assert loaded.read("Y").tolist() == frame.read("Y").tolist()
