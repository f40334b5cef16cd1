"""Hypothesis strategies for finite models that use every kind of draw."""

import numpy as np
from hypothesis import strategies as st

_FORMS = [
    "bernoulli([0.2, 0.7, 1][{a} % 3])",
    "({a} + {b} + bernoulli(0.3)) % 3",
    "categorical([[0.2, 0.3, 0.5], [0, 0.9, 0.1]][{a} > 0])",
    "gumbel_max([[0.2, 0.3, 0.5], [0.6, 0, 0.4]][{a} == {b}])",
    "bernoulli(0.4) ^ bernoulli(0.1 + 0.2 * min({a}, 2))",
    "bernoulli(1 / {a}) if {a} else 2 * bernoulli(0.5)",
    "categorical([0.1, 0.1, 0.1, 0.1, 0.1, 0.1, 0, 0.1, 0.1, 0.1, 0.1]) % (2 + ({a} > {b}))",
    "binomial(min({a}, 2), [0.3, 1, 0.5][{b} % 3])",
    "argmax([{a}, 1, {b}]) if bernoulli(0.5) else floor(dot([{a}, {b}], [0.5, 0.7]) + round(sum([{a}, {b}]) / 2)) % 3",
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


_MIXED_FORMS = [
    "normal({a} / 2, 1 + abs({b}))",
    "uniform(-1, 2 + {a} ** 2) - min({a}, {b}, 0.5) * max([{b}, 0])",
    "tanh({a}) + sin({b}) * cos({a}) + sigmoid({b}) + exp(-abs({a}))",
    "log({a}) if {a} > 0.1 else sqrt(1 - min({a}, 0))",
    "clip({a}, -1, 1) // 0.3 + {b} % 2 + 2 ** clip({b}, -2, 2)",
    "({a} > 0) ^ ({b} <= 0.5) | ({a} != {b}) & (not {a} >= 1)",
    "{a} > 0 and normal({b}, 1) or 0.25",
    "bernoulli(sigmoid({a})) + [[0.5, 1.5], [2, 3]][{a} > 0][{b} < 0] * {b}",
    "categorical([0.5 * sigmoid({a}), 0, 1 - 0.5 * sigmoid({a})])",
    "gumbel_max([0.5 * sigmoid({a}), 0, 0.5 - 0.5 * sigmoid({a}), 0.5]) * 0.5",
    "[{a}, {b}, 3][bernoulli(0.5) + ({a} > {b})]",
    "max(normal([{a}, {b}], 1) * [1, 2]) + F[1] + F[bernoulli(0.5)]",
    "[1, 2, 4][mood] * {a} + (mood == 'calm') + (mood > 'calm')",
    "-{a} * 2 - 0.5 * -{b} - (3 - {a}) + -(2 * {b}) * {a}",
    "max(normal({a}, 1, shape=[3000]) + {b}) - 3",
    "max([0.5, 1.5][F > {a}]) + min(categorical([0.5, 0.5], shape=[2]))",
    "poisson(40 * sigmoid({a})) / 20 - binomial(poisson(30), sigmoid({b})) / 20 + binomial(3, sigmoid({a}))",
    "gamma(abs({a}), 0.5) - gamma(1 + mood_rank, sigmoid({b})) + beta(0.5, 1 + sigmoid({b})) * exponential(1)",
    "laplace({a}, 1) + student_t(4 + abs({b}), 1, 0.5) - pareto(3 + mood_rank) + lognormal(tanh({b}), 0.5)",
    "sum(beta([1, 2], 3) * F) + dot([[1, 2], [3, 4]], [{a}, {b}])[1] / 7 + argmax(F) + floor({a}) - round({b}, 1)",
]
_FUNCTIONS = [
    lambda V0, prev_S, t: np.sin(V0) + prev_S * t,
    lambda F, mood: np.where(mood == "sad", F.sum(axis=1), 0.25),
    lambda V0: (V0 > 0).astype(np.int8),
]


@st.composite
def mixed_problems(draw):
    """The same, for continuous, labelled and array-valued variables, Python equations, and any shape of action."""

    def equation(*parents):
        a, b = (draw(st.sampled_from(["prev(S)", "t", "F[0]", *parents])) for _ in range(2))
        return draw(st.sampled_from(_MIXED_FORMS)).format(a=a, b=b)

    equations = {"F": "normal(0, 1, shape=[2])", "mood": "'sad' if F[0] < -0.5 else ['calm', 'glad'][F[1] > 0]"}
    equations["mood_rank"] = "[0, 1, 2][mood]"
    equations |= {"V0": equation(), "V1": draw(st.sampled_from([equation("V0"), *_FUNCTIONS]))}
    continuous = draw(st.booleans())
    equations["X"] = "tanh(V1)" if continuous else "categorical([0.2, 0.3, 0.5]) if V1 > 0.5 else 5"
    equations |= {"S": f"tanh({equation('X', 'V0')}) + normal(0, 0.1)", "Y": equation("X", "S", "V1")}
    equations["done"] = draw(st.sampled_from(["S > 0.95", "max(S - 0.95, 0)"]))
    if draw(st.booleans()):
        equations["X"] = (lambda V1: np.tanh(V1)) if continuous else lambda V1: np.where(V1 > 0.5, 2, -1)
    starts = [{"S": "0"}, {"S": "normal(0, 1)", "require": "S > 0"}, {"U": "uniform(0, 1)", "S": lambda U: U**2}]
    initial = draw(st.sampled_from(starts))
    roles = {"reward": "Y", "terminal": "done", "feedback": ["S", "X"], "bounds": {"X": [-1, 1]} if continuous else {}}
    roles["observe"] = draw(st.sampled_from([[], ["mood"], ["prev(S)", "mood", "F", "V0"]]))
    roles |= draw(st.sampled_from([{"action": "X"}, {"intervene": ["X"]}]))
    roles |= draw(st.sampled_from([{"horizon": 3}, {"time_limit": 3}, {}]))
    values = {"mood": ["sad", "calm", "glad"]} | ({} if continuous else {"X": [5, -1, 2]})
    return {"equations": equations, "initial": initial, "values": values}, roles
