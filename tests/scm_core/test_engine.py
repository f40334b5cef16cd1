import copy

import numpy as np
import pytest

from woulda import SCM, WouldaError
from woulda.scm_core.kernels import FIRST_FREE_SLOT, PAID, RUN, CopyOf, Index, IsTrue, Routine, Vector, compile_system
from woulda.scm_core.noise import AddressedNoise

MODEL = SCM(
    equations={
        "A": "bernoulli(0.5)",
        "L": "['low', 'mid', 'high'][categorical([0.2, 0.3, 0.5])]",
        "X": "normal(A, 1)",
        "Y": lambda X: np.maximum(X, 0),
    }
)
ROWS = 100


def compiled(pinned=(), **outputs):
    return compile_system(Routine(MODEL.network, MODEL.system, MODEL.probe, **outputs), pinned=pinned)


def addressed(system):
    frame = system.frame(ROWS, seed=3, stream="test")
    frame.address[RUN] = np.arange(ROWS)
    return frame


def by_evaluator(frame):
    values = {}
    MODEL.system.run(values, ROWS, AddressedNoise(3, "test", frame.address))
    return values


def test_each_kind_of_output_is_what_the_evaluator_gives():
    derived = {
        "@both": Index(["A", "L"]),
        "@positive": IsTrue("Y", otherwise=0),
        "@always": IsTrue(None, otherwise=1),
        "@label": CopyOf("L"),
        "@vector": Vector(["L", "X"], bounds=np.array([[0.0, -1.0], [1.0, 1.0]])),
    }
    frame = addressed(compiled(paid="Y", derived=derived))
    frame.run(ROWS)
    values = by_evaluator(frame)
    level = np.array([MODEL.network.values["L"].tolist().index(label) for label in values["L"]])
    assert frame.positions("@both").tolist() == (3 * values["A"] + level).tolist()
    assert frame.positions("@positive").tolist() == (values["Y"] > 0).tolist()
    assert frame.positions("@always").all()
    assert frame.read("@label").tolist() == values["L"].tolist()
    assert frame.vectors("@vector") == pytest.approx(np.column_stack([level.clip(0, 1), values["X"].clip(-1, 1)]))
    assert frame.reals[PAID] == pytest.approx(values["Y"])


def test_pinned_names_lie_side_by_side_in_the_order_given():
    frame = addressed(compiled(pinned=["Y", "@mine", "A", "X"], variables=["Y"]))
    frame.run(ROWS)
    values = by_evaluator(frame)
    assert frame.state[FIRST_FREE_SLOT + 1].tolist() == values["A"].tolist()
    assert frame.registers[:2] == pytest.approx(np.array([values["Y"], values["X"]]))


def test_a_copy_of_a_frame_calls_python_on_its_own_rows():
    frame = addressed(compiled(variables=["Y"]))
    twin = copy.deepcopy(frame)
    twin.run(ROWS)
    assert twin.read("Y") == pytest.approx(by_evaluator(frame)["Y"])
    assert not frame.read("Y").any()


def test_too_many_rows_are_refused_before_any_memory_is_taken():
    with pytest.raises(WouldaError, match="too many at once"):
        compiled(variables=["Y"]).frame(10**9, seed=0, stream="test")
