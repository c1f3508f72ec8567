from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from unittest import mock

import pytest
from emulation import emulated

from workbench.backends.gpu import device
from workbench.backends.gpu.compiler import cubin
from workbench.errors import DeviceError


@cache
def _real_device():
    """The device, or why there is none."""
    try:
        return device.current_device()
    except DeviceError as error:
        return str(error).partition(". ")[0]


@cache
def _posing_as_sm80(number):
    """A newer GPU runs the code for an older one, if that is compiled for it."""
    older = device.Device(number)
    architecture = f"sm_{older.machine.capability}"
    older.machine, older.build = replace(older.machine, capability=80), lambda source: cubin(source, architecture)
    return older


def _as_current(name):
    if not name.startswith("real"):
        return emulated(name) if find_spec("ziglang") else pytest.skip("the emulator needs the ziglang package")
    if isinstance(real := _real_device(), str):
        pytest.skip(real)
    if name == "real":
        return nullcontext()
    if real.machine.capability < 90:
        pytest.skip("this GPU runs the code for sm_80 anyway")
    return mock.patch.object(device, "current_device", lambda: _posing_as_sm80(real.number))


@pytest.fixture(params=["h100", "real"])
def gpu(request):
    """The current device: an emulated stock machine, or the real one."""
    with _as_current(request.param):
        yield device.current_device()
