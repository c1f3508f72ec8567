import pytest

import workbench as wb
from support import MACHINE
from workbench.widgets.session import Session


@pytest.fixture
def ws():
    return wb.example("encoder", sizes={"sequence_length": 16}, machine=MACHINE)


@pytest.fixture
def session(ws):
    return Session(ws)
