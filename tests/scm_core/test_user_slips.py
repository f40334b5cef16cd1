"""What people type when they do not know the rules: it gets the right answer, or an error that names the cause."""

import pytest

from woulda import SCM, Problem, WouldaError

TRIAL = SCM(equations={"Z": "bernoulli(0.3)", "X": "bernoulli(0.2 + 0.6 * Z)", "Y": "bernoulli(0.1 + 0.5 * X)"})
LINE = SCM(noise={"U": "normal(0, 1)"}, equations={"X": "U + normal(0, 1)", "Y": "normal(2 * X, 1)"})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("P(X=0 & Y=1)", "Join comparisons with `and`"),
        ("P(Y=1 | X=0 & Z=1)", "Join comparisons with `and`"),
        ("E[Y | do(X=1)] - E[Y | do(X=0)]", "joins several queries"),
        ("P(Y[X==0]=1)", r"In the query: .* Y\[X=1, Z=0\]"),
        ("P(Y | do(X=2))", r"list them under \[values\]"),
        ("E[1 / X | Z=1]", "1 / 0"),
        ("P(Y=1 | 1 / X > 0)", "1 / 0"),
    ],
)
def test_a_slip_in_a_query_is_named(text, message):
    with pytest.raises(WouldaError, match=message):
        TRIAL.query(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [("0,5", "stray comma"), ("A = 1", "== compares"), ("max([])", "is empty"), ("[1, 2][()]", "is empty")],
)
def test_a_slip_in_an_equation_is_named(text, message):
    with pytest.raises(WouldaError, match=message):
        SCM(equations={"A": "1", "X": text})


@pytest.mark.parametrize(
    ("text", "value"),
    [("1  # one\n + 2  # don't `stop`\n + 4", 7), ("'#' == '#'", 1), ("10000000000000000000", 1e19)],
)
def test_an_equation_means_what_it_does_in_python(text, value):
    assert SCM(equations={"X": text}).query("E[X]").value == value


def test_evidence_can_rule_out_a_fault():
    assert TRIAL.query("E[Y / X | X=1]").value == 0.6


def test_a_power_of_a_power_is_inverted_with_all_its_roots():
    model = SCM(equations={"U": "uniform(-3, 3)", "odd": "(U ** 3) ** 3", "even": "(U ** 3) ** 2"})
    assert model.query("E[U | odd=512]", samples=1000).value == pytest.approx(2)
    assert model.query("P(U=-2 | even=64)", samples=10_000).value == pytest.approx(0.5, abs=0.02)


def test_a_label_or_truth_value_exists_even_where_it_cannot_occur():
    equations = {"X": "normal(0, 1)", "up": "X > 0", "level": "'hi' if up else 'lo'", "low": "level == 'lo'"}
    assert SCM(equations=equations).do(X=2).query("P(up=0 or low=1)").value == 0
    fixed = SCM(constants={"on": 1}, equations={"level": "'hi' if on else 'lo'", "low": "level == 'lo'"})
    assert fixed.query("P(level)").value == {"hi": 1, "lo": 0}


@pytest.mark.parametrize("shift", ["X + 1", "2 * X - X + 1", lambda X: X + 1])
def test_a_shift_keeps_the_noise_of_the_variable(shift):
    before, after = LINE.sample(20, seed=0), LINE.do(X=shift).sample(20, seed=0)
    assert after.columns == before.columns
    assert (after["Y"] - before["Y"]).to_list() == pytest.approx([2] * 20)


def test_shifts_add_up_and_bring_noise_of_their_own(tmp_path):
    LINE.do(X="X + normal(1, 1)").do(X="X + normal(2, 1)", U="2 * U").save(tmp_path / "shifted.toml")
    shifted = SCM.load(tmp_path / "shifted.toml")
    assert (shifted.query("E[X]").value, shifted.query("Var[X]").value) == pytest.approx((3, 7))
    assert shifted.graph == LINE.graph


def test_a_shift_starts_from_an_earlier_intervention():
    assert LINE.query("E[Y[X=X + 1] | do(X=3)]").value == 8
    assert LINE.do(X=3).query("E[Y | do(X=X + 1)]").value == 8
    assert LINE.abduct("X=0, Y=1").do(X=3).query("E[Y | do(X=X + 1)]").value == pytest.approx(9)


def test_a_number_as_text_is_that_number():
    assert LINE.do(X="2").equations == LINE.do(X=2).equations
    with pytest.raises(WouldaError, match="Its values are like"):
        LINE.do(X="'high'")


def test_a_textbook_model_can_be_a_problem():
    problem = Problem.load("simpson", action="treatment", reward="recovery")
    assert problem.optimum.interventional == pytest.approx(357 / 700 * 81 / 87 + 343 / 700 * 192 / 263)


def test_a_new_reward_expression_leaves_nothing_of_the_old_one():
    problem = Problem(TRIAL, intervene="X", reward="Y - X").with_parameters(reward="Y + X", graph="X -> Y")
    assert problem.feedback == ("Z", "X", "Y", "reward")
    assert problem.graph.parents("reward") == ("X", "Y")


def test_a_variable_called_reward_gets_only_the_briefed_edges():
    model = SCM(equations={"X": "bernoulli(0.5)", "W": "X", "reward": "W"})
    assert Problem(model, intervene="X", reward="reward", graph="X -> W").graph.parents("reward") == ()


@pytest.mark.parametrize(
    "equations",
    [
        {"X0": "bernoulli(0.5)", **{f"X{i + 1}": f"[X{i}, X{i}, X{i}, X{i}]" for i in range(16)}},
        {"A": "normal(0, 1, shape=[9000, 1])", "B": "normal(0, 1, shape=[9000])", "C": "A * B"},
        {"A": "bernoulli(0.5, shape=[9000])", "B": "[A, A][A]"},
    ],
)
def test_lists_that_would_fill_the_memory_are_refused(equations):
    with pytest.raises(WouldaError, match="past the limit"):
        SCM(equations=equations)


def test_one_rare_fault_is_found_among_many_that_cannot_occur():
    copies = {"A": "bernoulli(0.5)", "X0": "A", **{f"X{i + 1}": f"[0, 1][X{i} + A - X0]" for i in range(30)}}
    assert SCM(equations=copies).query("P(X30=1 | do(A=1))").value == 1
    with pytest.raises(WouldaError, match="equation of X20: the index 2"):
        SCM(equations=copies | {"X20": "[0, 1][X19 + bernoulli(1e-30)]"})
    with pytest.raises(WouldaError, match="equation of X1: the index"):
        SCM(equations=copies | {"X1": "[0, 1][2 * A - X0]"}).query("P(X30=1 | do(X0=0))")


def test_a_name_keeps_the_spelling_that_a_keyboard_gives():
    micro = "\N{MICRO SIGN}"
    model = SCM(constants={micro: 2}, equations={"x²": f"{micro} ** 2", "größe": "x² + 1"})
    assert model.query(f"E[größe + {micro} | do(x²=4)]").value == 7
    with pytest.raises(WouldaError, match="accent as a character of its own"):
        SCM(equations={"e\N{COMBINING ACUTE ACCENT}": "1"})


def test_the_command_line_sets_an_odd_name_to_an_odd_label(cli, tmp_path):
    SCM(values={"the dose": ["1,5 mg", "a=b"]}, equations={"the dose": "bernoulli(0.5)"}).save(tmp_path / "m.toml")
    assert cli("sample", tmp_path / "m.toml", "-n", 1, "--do", "the dose=a=b").out == "the dose\na=b\n"


def test_a_drawing_that_cannot_be_written_is_an_error(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(WouldaError, match="Cannot write"):
        TRIAL.graph.draw(tmp_path / "file" / "graph.svg")


def test_a_table_of_constants_is_not_a_variable():
    with pytest.raises(WouldaError, match=r"table of constants.*'recovery'"):
        SCM.load("simpson").query("P(cured)")


def test_a_chain_with_very_many_arms_has_an_exact_optimum():
    noise = {f"U{i}": "bernoulli(0.4)" for i in range(10)}
    chain = {f"X{i}": f"bernoulli(0.1) ^ U{i} ^ U{i + 1} ^ {f'X{i - 1}' if i else 0}" for i in range(9)}
    model = SCM(noise=noise, equations={**chain, "Y": "bernoulli(0.1) ^ X8 ^ U9 ^ X0"})
    optimum = Problem(model, intervene=list(chain), reward="Y").optimum
    assert optimum.kind == "exact"
    assert optimum.observational == pytest.approx(model.query("E[Y]").value)


def test_a_fault_upstream_of_weighed_evidence_is_reported():
    model = SCM(equations={"A": "normal(0, 1)", "B": "sqrt(A + 3)", "C": "normal(1 if B > 1 else 0, 1)"})
    with pytest.raises(WouldaError, match="equation of B"):
        model.query("E[A | C=1]", samples=20_000)
