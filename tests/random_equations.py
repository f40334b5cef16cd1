"""Hypothesis strategies for finite models that use every kind of draw."""

from hypothesis import strategies as st

_FORMS = [
    "bernoulli([0.2, 0.7, 1][{a} % 3])",
    "({a} + {b} + bernoulli(0.3)) % 3",
    "categorical([[0.2, 0.3, 0.5], [0, 0.9, 0.1]][{a} > 0])",
    "gumbel_max([[0.2, 0.3, 0.5], [0.6, 0, 0.4]][{a} == {b}])",
    "bernoulli(0.4) ^ bernoulli(0.1 + 0.2 * min({a}, 2))",
    "bernoulli(1 / {a}) if {a} else 2 * bernoulli(0.5)",
    "categorical([0.1, 0.1, 0.1, 0.1, 0.1, 0.1, 0, 0.1, 0.1, 0.1, 0.1]) % (2 + ({a} > {b}))",
]


def _equation(draw, parents):
    a, b = (draw(st.sampled_from(parents or ["1"])) for _ in range(2))
    return draw(st.sampled_from(_FORMS)).format(a=a, b=b)


@st.composite
def finite_equations(draw, inputs=(), least=2):
    """Equations of V0, V1, ..., whose values are among 0, 1 and 2."""
    equations = {}
    for number in range(draw(st.integers(least, 6))):
        equations[f"V{number}"] = _equation(draw, [*inputs, *equations])
    return equations


@st.composite
def sequential_problems(draw):
    """The arguments of a model and its roles: episodes that start by rejection, and end at different times."""
    equations = draw(finite_equations(inputs=["prev(S)", "t % 3"], least=1))
    before = list(equations)
    equations["X"] = f"({_equation(draw, before)}) % 3"
    equations["S"] = f"(X + ({_equation(draw, [*before, 'prev(S)'])})) % 3"
    equations["Y"] = _equation(draw, ["X", "S", *before])
    equations["done"] = "S == 2 and bernoulli(0.5)"
    initial = {"S": "categorical([0.3, 0.3, 0.4])", "luck": "bernoulli(0.5)", "require": "S < 2 or luck"}
    roles = {"reward": "Y", "terminal": "done", "observe": ["prev(S)", before[0]], "feedback": ["S", "X"]}
    roles |= draw(st.sampled_from([{"action": "X"}, {"intervene": ["X", "S"]}]))
    roles |= draw(st.sampled_from([{"horizon": 3}, {"time_limit": 3}]))
    return {"equations": equations, "initial": initial, "values": {"X": [0, 1, 2]}}, roles
