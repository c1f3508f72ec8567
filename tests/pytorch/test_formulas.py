"""Elementwise calls at values that no example holds, against PyTorch."""

import math

import numpy as np
import pytest

import workbench as wb
from support import MACHINE

torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")
functional = torch.nn.functional

SIZES = (0.0, 1e-9, 1e-4, 0.3, 1.0, 1.5, 7.25, 100.0, 1000.0, math.inf)
FLOATS = (*SIZES, *(-size for size in SIZES), math.nan)
INTEGERS = tuple(sign * size for size in (1, 3, 7, 2**24 + 1, 2**53 + 1) for sign in (1, -1))


class Each(torch.nn.Module):
    def __init__(self, functions):
        super().__init__()
        self.functions = functions

    def forward(self, a, b):
        return {name: function(a, b) for name, function in self.functions.items()}


def assert_all_agree(functions, values, dtype, tolerance):
    column = torch.tensor(values, dtype=dtype)
    a, b = column.repeat(len(values)), column.repeat_interleave(len(values))
    ws = wb.from_torch(module := Each(functions), (torch.ones_like(a), torch.ones_like(b)), machine=MACHINE)
    for target in ("reference", "cpu"):
        found = ws.compile(target)({"a": a, "b": b})
        for name, expected in module(a, b).items():
            np.testing.assert_allclose(found[name], expected, tolerance, 1e-30, err_msg=name, strict=True)
            assert tolerance or found[name].tolist() == expected.tolist(), name


OF_FLOATS = {
    "logsigmoid": lambda a, b: functional.logsigmoid(a),
    "cross entropy": lambda a, b: functional.binary_cross_entropy_with_logits(a, torch.ones_like(a), reduction="none"),
    "logaddexp": torch.logaddexp,
    "log1p": lambda a, b: a.log1p(),
    "expm1": lambda a, b: torch.special.expm1(a),
    "log10": lambda a, b: a.log10(),
    "atan2": torch.atan2,
    "sign": lambda a, b: a.sign(),
    "xlogy": torch.xlogy,
    "heaviside": torch.heaviside,
    "floor division": lambda a, b: a // b,
    "truncating division": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    "remainder": lambda a, b: a % b,
    "remainder of a number": lambda a, b: a % 0.3,
    "leaky relu": lambda a, b: functional.leaky_relu(a, 0.1),
    "selu": lambda a, b: functional.selu(a),
    "celu": lambda a, b: functional.celu(a, 0.3),
    "degrees": lambda a, b: a.rad2deg(),
    "scaled": lambda a, b: torch.add(a * 0.1, b, alpha=0.7),
    "addcmul": lambda a, b: torch.addcmul(a, b, b, value=0.7),
    "filled": lambda a, b: torch.full_like(a, 0.1),
    "ignored term": lambda a, b: torch.addmm(a[:, None], b[:, None], b.new_ones(1, 1), beta=0, alpha=0.1),
}


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float64, 1e-13)])
def test_floats(dtype, tolerance):
    assert_all_agree(OF_FLOATS, FLOATS, dtype, tolerance)


def test_large_integers_are_divided_exactly():
    functions = {mode: lambda a, b, mode=mode: torch.div(a, b, rounding_mode=mode) for mode in ("floor", "trunc")}
    assert_all_agree(functions | {"remainder": lambda a, b: a % b}, INTEGERS, torch.int64, 0)


def test_gradients_at_ties_and_far_from_zero():
    module = Each({"loss": lambda a, b: (torch.logaddexp(a, b) - functional.logsigmoid(a)).sum()})
    a, b = torch.tensor([0.0, 2, -200, 200], requires_grad=True), torch.tensor([0.0, 2, 1, 1], requires_grad=True)
    ours = wb.from_torch(module, (a, b), machine=MACHINE).to_torch()
    found, expected = (torch.autograd.grad(each(a, b)["loss"], (a, b)) for each in (ours, module))
    torch.testing.assert_close(found, expected)


def test_a_function_that_would_be_wrong_in_its_tail_is_refused():
    with pytest.raises(wb.WorkbenchError, match="log_ndtr wrongly"):
        wb.from_torch(Each({"y": lambda a, b: torch.special.log_ndtr(a)}), (torch.ones(3), torch.ones(3)))
