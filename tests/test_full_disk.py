"""Each writer on a disk that takes no more: a clear error, the old file as it was, and no draft."""

import contextlib
import functools
import signal
from pathlib import Path

import pytest

import woulda
from woulda import WouldaError

resource = pytest.importorskip("resource")


@functools.cache
def made():
    casino = woulda.Problem.load("greedy-casino")
    return casino, woulda.collect(casino, "uniform", 20_000), woulda.run(casino, "random", runs=2, steps=5)


def policy():
    pytest.importorskip("stable_baselines3")
    return woulda.train("greedy-casino", {"name": "a2c", "policy_kwargs": {"net_arch": [2]}}, 1)


WRITERS = {
    "log.parquet": lambda: made()[1].save,
    "log.csv": lambda: made()[1].save,
    "log.csv.gz": lambda: made()[1].save,
    "model.toml": lambda: made()[0].save,
    "graph.svg": lambda: made()[0].graph.draw,
    "graph.png": lambda: made()[0].graph.draw,
    "table.csv": lambda: made()[2].export,
    "report.html": lambda: made()[2].report,
    "policy.zip": lambda: policy().save,
}


@contextlib.contextmanager
def full_disk():
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (40, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("name", WRITERS)
def test_the_old_file_outlasts_a_full_disk(name, tmp_path):
    write, path = WRITERS[name](), tmp_path / name
    write(path)
    old = path.read_bytes()
    with pytest.raises(WouldaError, match=f"Cannot write .*{name}: File too large"), full_disk():
        write(path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == old


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="no such device")
@pytest.mark.parametrize("name", ["log.parquet", "log.csv"])
def test_a_device_that_is_full_is_a_clear_error(name, tmp_path):
    (tmp_path / name).symlink_to("/dev/full")
    with pytest.raises(WouldaError, match="No space left"):
        made()[1].save(tmp_path / name)
