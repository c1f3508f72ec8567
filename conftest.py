import gc
import os
import tomllib
from importlib.util import find_spec
from pathlib import Path

import hypothesis
import pytest

from workbench.transforms.base import KINDS

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

TESTS = Path(__file__).parent / "tests"

# Doctests import every module, and these need the `torch` extra.
collect_ignore = [] if find_spec("torch") else ["workbench/pytorch", "workbench/frontends/torch"]


def pytest_configure(config):
    """Compiled kernels are kept between test runs, but not in the user's own cache."""
    os.environ.setdefault("WORKBENCH_CACHE", str(config.rootpath / ".pytest_cache" / "kernels"))


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    """Notebooks are slow, and so is what `tests/slow.toml` leaves out of the quick tests."""
    listed = tomllib.loads((TESTS / "slow.toml").read_text())
    quick = {(TESTS / file, test): count for file, tests in listed.items() for test, count in tests.items()}
    sweeps = {}
    for item in items:
        if item.path.suffix == ".ipynb":
            item.add_marker("slow")
        elif (test := (item.path, item.name.partition("[")[0])) in quick and not item.get_closest_marker("slow"):
            gpu = item.callspec.params.get("gpu") if hasattr(item, "callspec") else None
            sweeps.setdefault((test, gpu), []).append(item)  # each GPU has a sample of its own, as some may skip
    for (test, _), cases in sweeps.items():
        kept = {(2 * place + 1) * len(cases) // (2 * quick[test]) for place in range(quick[test])}
        for place in set(range(len(cases))) - kept:
            cases[place].add_marker("slow")


def pytest_collection_finish():
    """Every full garbage collection would otherwise walk all the libraries that the tests import."""
    gc.freeze()


@pytest.fixture
def own_kinds():
    """Forgets the transformations that a test defines."""
    before = dict(KINDS)
    yield
    KINDS.clear()
    KINDS.update(before)
