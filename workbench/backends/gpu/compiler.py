"""From CUDA to machine code, through NVRTC and the cache. It needs no GPU and no driver."""

from functools import cache
from typing import Any

from workbench.backends import cache as disk
from workbench.backends.code import packaged_source
from workbench.errors import CompileError

INSTALL_HINT = 'install the GPU extra, with pip install ".[gpu]" in the checkout'
# As on the CPU, each operation rounds on its own unless the code says `fma`.
_OPTIONS = ("--std=c++17", "--fmad=false", "--diag-suppress=177,550")


@cache
def _nvrtc() -> tuple[Any, str]:
    """The binding, and the compiler's version."""
    try:
        from cuda.bindings import nvrtc

        return nvrtc, str(nvrtc.nvrtcVersion()[1:])
    except (ImportError, RuntimeError) as error:
        raise CompileError(f"there is no CUDA compiler (NVRTC): {INSTALL_HINT}") from error


def cubin(source: str, architecture: str) -> bytes:
    """Compile `source`, which follows `hardware.cuh`, for an architecture such as `sm_80` or `sm_90a`."""
    (nvrtc, version), source = _nvrtc(), packaged_source("gpu/hardware.cuh") + source
    key = disk.digest(version, architecture, *_OPTIONS, source)
    if path := disk.find(key):
        return path.read_bytes()
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    try:
        options = [option.encode() for option in (*_OPTIONS, f"--gpu-architecture={architecture}")]
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
            nvrtc.nvrtcGetProgramLog(program, log := bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1]))
            raise CompileError(f"NVRTC failed for {architecture}:\n{log.decode(errors='replace')[:4000]}")
        nvrtc.nvrtcGetCUBIN(program, code := bytearray(nvrtc.nvrtcGetCUBINSize(program)[1]))
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    disk.publish([key], bytes(code), ".cubin")
    return bytes(code)
