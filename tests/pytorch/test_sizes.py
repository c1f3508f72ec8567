"""A module that is imported once, with a dynamic size, gives PyTorch's own results at other sizes."""

import math

import numpy as np
import pytest

import workbench as wb
from support import MACHINE, normal
from workbench.pytorch import compile_backend

torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")
nn, functional = torch.nn, torch.nn.functional

SIZES = (2, 3, 9, 31, 64, 90, 112)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def imported(function, dtype=np.float32):
    example = torch.from_numpy(normal(1, 2, 10, 64, dtype=dtype))
    return wb.from_torch(Function(function), example, dynamic={"x": {3: "n"}}, frozen=True, machine=MACHINE)


def assert_agrees(program, function, size, dtype=np.float32):
    x = normal(1, 2, 10, size, dtype=dtype)
    found, expected = program({"x": x})["output"], function(torch.from_numpy(x)).detach().numpy()
    tolerance = 1e-4 if dtype == np.float32 else 1e-13
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance, strict=True)


def counting(length):
    return lambda x: x.sum() + torch.arange(length(x.shape[-1]))


def resized(mode, **options):
    return lambda x: functional.interpolate(x, mode=mode, **options)


FUNCTIONS = {
    "rounding up": counting(lambda n: -(-n // 8)),
    "a negative dividend": counting(lambda n: (n - 40) // 8 + 6),
    "a negative divisor": counting(lambda n: n // -8 + 20),
    "a float's floor": counting(lambda n: math.floor(n * 0.7)),
    "a float's quotient": lambda x: x * (-x.shape[-1] // 2.5),
    "the first column": lambda x: x - x[..., :1],
    "the last column": lambda x: x - x[..., -1:],
    "adaptive mean": nn.AdaptiveAvgPool2d((None, 4)),
    "adaptive maximum": nn.AdaptiveMaxPool2d(4),
    "reflect and crop": lambda x: functional.pad(x, (-1, 1, 3, -8), "reflect"),
    "nearest": resized("nearest", scale_factor=0.7),
    "nearest by sizes": resized("nearest", scale_factor=0.7, recompute_scale_factor=True),
    "nearest thrice": resized("nearest", scale_factor=3),
    "nearest exact": resized("nearest-exact", size=37),
    "area": resized("area", scale_factor=0.5),
    "bilinear": resized("bilinear", scale_factor=0.7),
    "bilinear, barely": resized("bilinear", scale_factor=1.05),
    "bilinear to one": resized("bilinear", size=1),
    "corners": resized("bicubic", scale_factor=0.7, align_corners=True),
    "antialias": resized("bicubic", scale_factor=0.5, antialias=True),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_other_sizes_give_pytorchs_result(name):
    ws = imported(FUNCTIONS[name])
    programs = [ws.compile("reference")]
    ws.optimize("cpu")
    for program in (*programs, ws.compile("cpu", threads=1)):
        for size in SIZES:
            assert_agrees(program, FUNCTIONS[name], size)


@pytest.mark.parametrize("name", ["adaptive mean", "adaptive maximum", "nearest", "antialias"])
def test_gradients_of_resampling(name):
    x = torch.from_numpy(normal(1, 2, 10, 31)).requires_grad_()
    found, expected = (
        torch.autograd.grad(function(x).square().sum(), x)[0]
        for function in (imported(FUNCTIONS[name]).to_torch(), FUNCTIONS[name])
    )
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


def test_a_float_of_a_size_keeps_64_bits():
    def scaled(x):
        return x * x.shape[-1] ** -0.5

    assert_agrees(imported(scaled, np.float64).compile("reference"), scaled, 31, np.float64)


@pytest.mark.parametrize(
    ("function", "alike", "unalike"),
    [
        (lambda x: x.tensor_split(3, -1)[1], 7, 9),
        (lambda x: sum(part.amax(-1) for part in x.split(32, -1)), 40, 90),
        (lambda x: (y := functional.avg_pool2d(x, 2, 3, ceil_mode=True)) / y.shape[-1], 7, 9),
    ],
)
def test_sizes_at_which_pytorch_would_trace_otherwise_are_refused(function, alike, unalike):
    program = imported(function).compile("reference")
    assert_agrees(program, function, alike)
    with pytest.raises(wb.WorkbenchError, match=r"PyTorch's \w+ takes another branch"):
        program({"x": normal(1, 2, 10, unalike)})


def test_an_example_with_a_batch_of_one_fixes_nothing():
    layers = nn.Conv2d(2, 8, 3, 2), nn.MaxPool2d(3, 2, ceil_mode=True), nn.GroupNorm(2, 8), nn.Flatten(2)
    stem, block = nn.Sequential(*layers), nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    module = Function(lambda x: block(stem(x).mT))
    module.layers = nn.ModuleList([stem, block])
    dynamic = {"x": {0: "batch", 2: "h", 3: "w"}}
    program = wb.from_torch(module, torch.randn(1, 2, 20, 32), dynamic=dynamic, machine=MACHINE).compile("reference")
    for shape in ((3, 2, 9, 14), (2, 2, 7, 7), (1, 2, 23, 8)):
        x = torch.from_numpy(normal(*shape))
        np.testing.assert_allclose(program({"x": x})["output"], module(x).detach(), rtol=1e-3, atol=1e-4)


def test_a_modules_own_branch_for_a_size_of_one_is_kept():
    module, x = Function(lambda x: x * 2 if x.shape[0] == 1 else x + 1), torch.ones(1, 3)
    program = wb.from_torch(module, x, dynamic={"x": {0: "batch"}}, machine=MACHINE).compile("reference")
    np.testing.assert_array_equal(program({"x": x})["output"], module(x))
    with pytest.raises(wb.WorkbenchError, match="takes another branch"):
        program({"x": torch.ones(2, 3)})


def test_torch_compile_at_other_sizes():
    def function(x):
        return functional.adaptive_max_pool1d(x, 4, return_indices=True)[0] * -(-x.shape[-1] // 8)

    compiled = torch.compile(function, backend=compile_backend, dynamic=True)
    x = torch.from_numpy(normal(2, 3, 12))
    torch.testing.assert_close(compiled(x), function(x))
    x = torch.from_numpy(normal(2, 3, 20))
    with pytest.warns(RuntimeWarning, match="does not suit these sizes"):
        torch.testing.assert_close(compiled(x), function(x))


def test_heads_are_known_after_convolutions():
    first, second = torch.from_numpy(normal(4, 2, 3, 5)), torch.from_numpy(normal(8, 4, 3, 3))

    def heads(x):
        y = functional.conv2d(functional.conv2d(x, first, stride=2), second, stride=(1, 2))
        return y.flatten(2).mT.reshape(1, y.shape[2] * y.shape[3], -1, 4)

    ws = imported(heads)
    assert ws.graph.type("output").shape[2] == 2 and not ws.graph.binders
    for size in (9, 31, 90):
        assert_agrees(ws.compile("reference"), heads, size)
