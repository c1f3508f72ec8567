"""The array programs within the part of NumPy that DaCe parses, through its `auto_optimize`."""

import dace
import numpy as np
from dace.transformation.auto.auto_optimize import auto_optimize

from benchmarks.models import FOLDER
from tests.programs import atax, horizontal_diffusion


def jacobi2d(a, b):
    for _ in range(50):
        b[1:-1, 1:-1] = 0.2 * (a[1:-1, 1:-1] + a[1:-1, :-2] + a[1:-1, 2:] + a[2:, 1:-1] + a[:-2, 1:-1])
        a[1:-1, 1:-1] = 0.2 * (b[1:-1, 1:-1] + b[1:-1, :-2] + b[1:-1, 2:] + b[2:, 1:-1] + b[:-2, 1:-1])


@dace.program
def _heat_sweep(old, new):
    new[1:-1, 1:-1, 1:-1] = (
        0.125 * (old[2:, 1:-1, 1:-1] - 2.0 * old[1:-1, 1:-1, 1:-1] + old[:-2, 1:-1, 1:-1])
        + 0.125 * (old[1:-1, 2:, 1:-1] - 2.0 * old[1:-1, 1:-1, 1:-1] + old[1:-1, :-2, 1:-1])
        + 0.125 * (old[1:-1, 1:-1, 2:] - 2.0 * old[1:-1, 1:-1, 1:-1] + old[1:-1, 1:-1, :-2])
        + old[1:-1, 1:-1, 1:-1]
    )


def heat3d(a, b):
    for _ in range(25):
        _heat_sweep(a, b)
        _heat_sweep(b, a)


def softmax(x):
    e = np.exp(x - np.max(x, axis=1)[:, None])
    return e / np.sum(e, axis=1)[:, None]


def residual_layernorm(x, residual, bias, gain, shift):
    h = x + residual + bias
    centred = h - (np.sum(h, axis=1) / np.float32(x.shape[1]))[:, None]
    variance = np.sum(centred * centred, axis=1) / np.float32(x.shape[1])
    return centred / np.sqrt(variance + np.float32(1e-5))[:, None] * gain + shift


def diffusion(u, out, coeff):
    horizontal_diffusion(u, out, coeff)


def nearest_centre(points, centres):
    offset = points[:, None, :] - centres[None, :, :]
    return np.argmin(np.sum(offset * offset, axis=2), axis=1, result_type=dace.int64)


# Each with the argument that is its result, if it returns none.
DACE = {
    "jacobi2d": (jacobi2d, 0),
    "heat3d": (heat3d, 0),
    "softmax": (softmax, None),
    "residual_layernorm": (residual_layernorm, None),
    "horizontal_diffusion": (diffusion, 1),
    "atax": (atax, None),
    "nearest_centre": (nearest_centre, None),
}


def dace_program(name, examples):
    function, result = DACE[name]
    program = dace.program(function)
    graph = auto_optimize(program.to_sdfg(*examples), dace.DeviceType.CPU)
    graph.build_folder = str(FOLDER / "dace" / name)
    compiled = graph.compile()

    def run(*arrays):
        returned = compiled(**dict(zip(program.argnames, arrays, strict=True)))
        return returned if result is None else arrays[result]

    return run
