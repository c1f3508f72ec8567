import numpy as np
import pytest

import workbench as wb
from support import MACHINE, assert_same, run_onnxruntime


def _flat(outputs):
    """With each member of a sequence as an output of its own."""
    found = {}
    for name, value in outputs.items():
        if isinstance(value, list):
            found |= {f"{name}[{place}]": each for place, each in enumerate(value)}
        else:
            found[name] = np.array("empty", object) if value is None else value
    return found


@pytest.fixture
def agrees():
    """Checks a model against ONNX Runtime, on the reference as loaded and on the CPU optimised; gives that program."""

    def check(model, *feeds):
        ws = wb.load(model, machine=MACHINE)
        programs = [ws.compile("reference")]
        ws.optimize("cpu")
        programs.append(ws.compile("cpu", threads=1))
        for feed in feeds:
            arrays = {name: each if isinstance(each, list | None) else np.asarray(each) for name, each in feed.items()}
            expected = _flat(run_onnxruntime(model, arrays))
            for program in programs:
                assert_same(_flat(program(feed)), expected)
        return programs[1]

    return check
