import gc
from pathlib import Path
from types import SimpleNamespace

import matplotlib
import pytest
from hypothesis import settings

from woulda.cli.main import main

matplotlib.use("Agg")
gc.set_threshold(50_000)  # Compiled kernels leave millions of objects, which make each full sweep slow.
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.fixture
def public_data():
    """The folder of public data sets that is kept beside the checkout. Tests that need it skip without it."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public data sets are not beside the checkout")
    return folder


@pytest.fixture
def cli(capsys):
    """Run the command line in this process: `cli("list")` has `.status`, `.out` and `.err`."""

    def run(*arguments):
        with pytest.raises(SystemExit) as ended:
            main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        return SimpleNamespace(status=ended.value.code or 0, out=printed.out, err=printed.err)

    return run
