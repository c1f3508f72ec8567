import pytest

import workbench as wb
from support import MACHINE
from workbench.transforms.base import KINDS
from workbench.widgets.session import Session


@pytest.fixture
def ws():
    return wb.example("encoder", sizes={"sequence_length": 16}, machine=MACHINE)


@pytest.fixture
def session(ws):
    return Session(ws)


@pytest.fixture
def own_kinds():
    """Forgets the transformations that a test defines."""
    before = dict(KINDS)
    yield
    KINDS.clear()
    KINDS.update(before)
