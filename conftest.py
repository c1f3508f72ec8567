import os
from importlib.util import find_spec

import hypothesis
import pytest

from workbench.transforms.base import KINDS

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

# Doctests import every module, and these need the `torch` extra.
collect_ignore = [] if find_spec("torch") else ["workbench/pytorch", "workbench/frontends/torch"]


def pytest_configure(config):
    """Compiled kernels are kept between test runs, but not in the user's own cache."""
    os.environ.setdefault("WORKBENCH_CACHE", str(config.rootpath / ".pytest_cache" / "kernels"))


@pytest.fixture
def own_kinds():
    """Forgets the transformations that a test defines."""
    before = dict(KINDS)
    yield
    KINDS.clear()
    KINDS.update(before)
