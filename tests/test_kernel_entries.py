"""A kernel gets the same arguments through a record as Python would give the plain function."""

from typing import NamedTuple

import numba
import numpy as np
import pytest

from woulda._base.compiled import call_closure, closure, inplace_kernel, kernel, machine_code


class Mixed(NamedTuple):
    flag: bool
    table: np.ndarray
    small: np.int8
    nothing: None
    pair: tuple
    half: np.float32


@inplace_kernel
def read(mixed, empty, out):
    if mixed.small == 0:
        raise ValueError("no zero")
    out[0], out[1], out[2], out[3] = mixed.flag, mixed.table[1, 2], mixed.half, mixed.pair[0][-1]
    return mixed.small * mixed.pair[1]


@inplace_kernel
def call(words):
    return call_closure(words)


def mixed(small=-3):
    table = np.arange(24.0).reshape(4, 6)[::2, ::-2]
    return Mixed(True, table, np.int8(small), None, (np.arange(5, dtype=np.int16), 2**40), np.float32(0.5))


def by_closure(compiled):
    return lambda *arguments: call(closure(compiled, *arguments))


@pytest.mark.parametrize(
    "way",
    [read, by_closure(read), by_closure(numba.njit(read.py_func))],
    ids=["from Python", "by closure", "as numba unpickles it"],
)
def test_every_kind_of_argument_arrives_and_an_exception_comes_back(way):
    given, out = mixed(), np.zeros(4)
    assert way(given, (), out) == -3 * 2**40
    assert out.tolist() == [1, given.table[1, 2], 0.5, 4]
    with pytest.raises(ValueError, match="no zero"):
        way(mixed(0), (), out)


@pytest.mark.parametrize("wrong", [mixed()[:-1], mixed()._replace(table=[1.0]), mixed()._replace(half="a"), 7])
def test_arguments_that_do_not_fit_the_record_are_refused(wrong):
    code = machine_code(read, mixed(), (), np.zeros(4))
    for arguments in [(wrong, (), np.zeros(4)), (mixed(), (), np.zeros(4, np.float32)), (mixed(), ())]:
        with pytest.raises((TypeError, ValueError)):
            code(*arguments)


def test_a_view_that_a_kernel_returns_keeps_its_array_alive():
    tail = kernel(lambda values: values[1:])(np.arange(4.0))
    np.ones(4)  # It would take the freed memory.
    assert tail.base is not None and tail.tolist() == [1, 2, 3]
