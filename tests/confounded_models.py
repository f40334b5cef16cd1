"""An instrument and a front door, whose bounds are known."""

from woulda import SCM

COIN = {"U": "bernoulli(0.5)"}
INSTRUMENT = SCM(
    noise=COIN,
    equations={"Z": "bernoulli(0.5)", "X": "bernoulli(.1 + .5 * Z + .3 * U)", "Y": "bernoulli(.1 + .3 * X + .5 * U)"},
)
FRONT_DOOR = SCM(
    noise=COIN,
    equations={"X": "bernoulli(.2 + .6 * U)", "M": "bernoulli(.1 + .7 * X)", "Y": "bernoulli(.1 + .3 * M + .5 * U)"},
)
