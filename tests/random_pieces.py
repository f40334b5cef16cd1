"""Random piecewise and many-to-one expressions, each as text and as a plain NumPy function of the same noise."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

NOISE = {"U": "normal(0, 1)", "V": "normal(0.5, 2)", "W": "uniform(-1, 2)", "C": "bernoulli(0.3)"}

_FORMS = [
    ("({a} + {b})", lambda a, b, k: a + b),
    ("({a} - {k} * {b})", lambda a, b, k: a - k * b),
    ("({a} + max({b}, {k}))", lambda a, b, k: a + np.maximum(b, k)),
    ("min({a}, {b})", lambda a, b, k: np.minimum(a, b)),
    ("max({a}, {b}, {k})", lambda a, b, k: np.maximum(np.maximum(a, b), k)),
    ("min({a}, {k})", lambda a, b, k: np.minimum(a, k)),
    ("clip({a}, -1, {k} + 1)", lambda a, b, k: np.clip(a, -1, k + 1)),
    ("clip({a}, {b}, 2)", lambda a, b, k: np.minimum(np.maximum(a, b), 2)),
    ("abs({a} - {k})", lambda a, b, k: np.abs(a - k)),
    ("({a} if {b} > {k} else {k})", lambda a, b, k: np.where(b > k, a, k)),
    ("({a} if {a} > {k} else {b})", lambda a, b, k: np.where(a > k, a, b)),
    ("({a} if C else {b})", lambda a, b, k, c: np.where(c, a, b)),
    ("[{a}, {k}][C]", lambda a, b, k, c: np.where(c, k, a)),
    ("(({b} > {k}) * {a})", lambda a, b, k: (b > k) * a),
    ("({b} < {k} and {a})", lambda a, b, k: np.where(b < k, a, 0)),
    ("({a} + C)", lambda a, b, k, c: a + c),
    ("({a} * {b})", lambda a, b, k: a * b),
    ("({a} ** 2)", lambda a, b, k: a**2),
    ("({a} / (1 + abs({b})))", lambda a, b, k: a / (1 + np.abs(b))),
    ("tanh({a} / 2)", lambda a, b, k: np.tanh(a / 2)),
    ("exp(clip({a}, -3, 1.5))", lambda a, b, k: np.exp(np.clip(a, -3, 1.5))),
    ("sqrt(max({a}, 0))", lambda a, b, k: np.sqrt(np.maximum(a, 0))),
    ("sin({a})", lambda a, b, k: np.sin(a)),
    ("({a} % 1.5)", lambda a, b, k: a % 1.5),
    ("({a} // 1 + {b})", lambda a, b, k: a // 1 + b),
]


class Piece(NamedTuple):
    text: str
    of: Callable


TARGET = Piece("(U > 0) + 2 * (V > 1) + W + C", lambda of: (of["U"] > 0) + 2 * (of["V"] > 1) + of["W"] + of["C"])


def draw_noise(rng, rows):
    return {
        "U": rng.normal(0, 1, rows),
        "V": rng.normal(0.5, 2, rows),
        "W": rng.uniform(-1, 2, rows),
        "C": (rng.random(rows) < 0.3).astype(int),
    }


def random_piece(rng, depth, names="UVW"):
    if depth == 0:
        name = str(rng.choice(list(names)))
        return Piece(name, lambda noise: noise[name])
    text, function = _FORMS[rng.integers(len(_FORMS))]
    a, b = random_piece(rng, depth - 1, names), random_piece(rng, rng.integers(depth), names)
    k = float(rng.choice([0, 0.3, -0.7, 1.1]))

    def of(noise):
        coin = [noise["C"]] if "C" in text else []
        return function(a.of(noise), b.of(noise), k, *coin) * 1.0

    return Piece(text.format(a=a.text, b=b.text, k=k), of)
