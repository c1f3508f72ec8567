"""NVRTC takes the generated code, for each generation, with no GPU."""

import numpy as np
import pytest
from case_files import CASES

import workbench as wb
from support import build
from workbench.backends.code import packaged_source
from workbench.backends.gpu.compiler import cubin
from workbench.errors import CompileError
from workbench.ops import Softmax

pytest.importorskip("cuda.bindings", reason="compiling CUDA needs the `dev` or the `gpu` extra")


def assert_compiles(ws):
    ws.optimize("gpu")
    source = ws.source("gpu").removeprefix(packaged_source("gpu/hardware.cuh"))
    assert cubin(source, ws.machine.architecture).startswith(b"\x7fELF")
    return source


@pytest.mark.parametrize("machine", ["a100", "h100"])
@pytest.mark.parametrize("name", ["encoder", "convnet"])
def test_an_example_model(name, machine):
    assert "gpu::product<gpu::tf32" in assert_compiles(wb.example(name, machine=machine))


@pytest.mark.parametrize("machine", ["a100", "h100"])
def test_products_and_attention_in_float16(machine):
    def function(x, w):
        return ((q := x @ w) @ x.transpose([1, 0])).apply(Softmax((1,))) @ q

    source = assert_compiles(build(function, x=(np.float16, [256, 64]), w=(np.float16, [64, 64]), machine=machine))
    assert "gpu::product<gpu::float16" in source and "gpu::attention<gpu::float16" in source


@pytest.mark.parametrize("machine", ["a100", "h100"])
def test_a_product_in_float64_and_a_scan_in_phases(machine):
    x = np.zeros((1001, 301))
    source = assert_compiles(wb.trace(lambda x: np.cumsum(x @ x.T), x, machine=machine))
    assert "gpu::product<gpu::float64" in source and "phase == 2" in source


@pytest.mark.parametrize("name", ["integer_div_mod_signs", "lossy_cast_chains", "odd_value_names", "resize_modes"])
def test_scalar_code(name):
    assert "KERNEL(" in assert_compiles(wb.load(CASES[0].with_name(name) / "model.onnx", machine="h100"))


def test_the_compilers_complaint_is_shown():
    with pytest.raises(CompileError, match='identifier "missing" is undefined'):
        cubin("KERNEL(32, 1) kernel() { missing(); }", "sm_80")
