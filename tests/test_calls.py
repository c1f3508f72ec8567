"""The benchmark of calls must not fall behind the API."""

import inspect
import re

import workbench as wb
from benchmarks import calls
from workbench.widgets import session


def test_every_method_and_widget_action_is_timed():
    source = inspect.getsource(calls)
    methods = {name for name, each in vars(wb.Workspace).items() if inspect.isfunction(each) and name[0] != "_"}
    assert methods - set(re.findall(r'meter\("ws\.(\w+)', source)) == set()
    assert set(session._ACTIONS) - set(re.findall(r'click\("(\w+)"', source)) == set()
