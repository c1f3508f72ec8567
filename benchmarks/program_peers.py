"""The array programs as a numba user and a JAX user would write them for speed."""

from types import FunctionType

import jax
import jax.numpy as jnp
import numba
import numpy as np
from numba import prange

from benchmarks.further_programs import black_scholes, correlation, life, nbody

jax.config.update("jax_enable_x64", True)
loops = numba.njit(parallel=True, fastmath=True)


@loops
def _jacobi_sweep(old, new):
    for i in prange(1, old.shape[0] - 1):
        for j in range(1, old.shape[1] - 1):
            new[i, j] = 0.2 * (old[i, j] + old[i, j - 1] + old[i, j + 1] + old[i + 1, j] + old[i - 1, j])


@loops
def _heat_sweep(old, new):
    for i in prange(1, old.shape[0] - 1):
        for j in range(1, old.shape[1] - 1):
            for k in range(1, old.shape[2] - 1):
                twice = 2.0 * old[i, j, k]
                new[i, j, k] = (
                    0.125 * (old[i + 1, j, k] - twice + old[i - 1, j, k])
                    + 0.125 * (old[i, j + 1, k] - twice + old[i, j - 1, k])
                    + 0.125 * (old[i, j, k + 1] - twice + old[i, j, k - 1])
                    + old[i, j, k]
                )


def _alternating(sweep, pairs):
    def run(a, b):
        for _ in range(pairs):
            sweep(a, b)
            sweep(b, a)
        return a

    return run


@loops
def _softmax(x, out):
    for i in prange(x.shape[0]):
        peak, total = x[i].max(), np.float32(0)
        for j in range(x.shape[1]):
            out[i, j] = np.exp(x[i, j] - peak)
            total += out[i, j]
        for j in range(x.shape[1]):
            out[i, j] /= total
    return out


@loops
def _layernorm(x, residual, bias, gain, shift, out):
    width = x.shape[1]
    for i in prange(x.shape[0]):
        total = squares = np.float32(0)
        for j in range(width):
            out[i, j] = x[i, j] + residual[i, j] + bias[j]
            total += out[i, j]
        mean = np.float32(total / width)
        for j in range(width):
            squares += (out[i, j] - mean) * (out[i, j] - mean)
        inverse = np.float32(1 / np.sqrt(squares / width + 1e-5))
        for j in range(width):
            out[i, j] = (out[i, j] - mean) * inverse * gain[j] + shift[j]
    return out


@numba.njit(inline="always")
def _laplacian(u, i, j, k):
    return 4.0 * u[i, j, k] - (u[i + 1, j, k] + u[i - 1, j, k] + u[i, j + 1, k] + u[i, j - 1, k])


@numba.njit(inline="always")
def _flux(u, i, j, k, di, dj):
    slope = _laplacian(u, i + di, j + dj, k) - _laplacian(u, i, j, k)
    return 0.0 if slope * (u[i + di, j + dj, k] - u[i, j, k]) > 0.0 else slope


@loops
def _diffusion(u, out, coeff):
    for i in prange(2, u.shape[0] - 2):
        for j in range(2, u.shape[1] - 2):
            for k in range(u.shape[2]):
                across = _flux(u, i, j, k, 1, 0) - _flux(u, i - 1, j, k, 1, 0)
                along = _flux(u, i, j, k, 0, 1) - _flux(u, i, j - 1, k, 0, 1)
                out[i - 2, j - 2, k] = u[i, j, k] - coeff[i - 2, j - 2, k] * (across + along)
    return out


@loops
def _atax(a, x, parts):
    sums = np.zeros((parts, a.shape[1]), a.dtype)
    for part in prange(parts):
        for i in range(part * a.shape[0] // parts, (part + 1) * a.shape[0] // parts):
            dot = np.float32(0)
            for j in range(a.shape[1]):
                dot += a[i, j] * x[j]
            for j in range(a.shape[1]):
                sums[part, j] += dot * a[i, j]
    return sums


@loops
def _nearest(points, centres):
    nearest = np.empty(len(points), np.int64)
    for i in prange(len(points)):
        best = np.float32(3e38)
        for c in range(len(centres)):
            distance = np.float32(0)
            for d in range(points.shape[1]):
                distance += (points[i, d] - centres[c, d]) * (points[i, d] - centres[c, d])
            if distance < best:
                best, nearest[i] = distance, c
    return nearest


# NumPy allocates the large results, since it asks for huge pages and numba does not.
NUMBA = {
    "jacobi2d": _alternating(_jacobi_sweep, 50),
    "heat3d": _alternating(_heat_sweep, 25),
    "softmax": lambda x: _softmax(x, np.empty_like(x)),
    "residual_layernorm": lambda x, *rest: _layernorm(x, *rest, np.empty_like(x)),
    "horizontal_diffusion": _diffusion,
    "atax": lambda a, x: _atax(a, x, numba.get_num_threads()).sum(axis=0),
    "nearest_centre": _nearest,
}


def _jax_layernorm(x, residual, bias, gain, shift):
    return jax.nn.standardize(x + residual + bias, axis=1, epsilon=1e-5) * gain + shift


def _jax_nearest(points, centres):
    return jnp.argmin(jnp.sum((points[:, None] - centres[None]) ** 2, axis=2), axis=1)


def _jax_alternating(inside, pairs):
    def sweep(old, new):
        return new.at[(slice(1, -1),) * old.ndim].set(inside(old))

    def pair(_, grids):
        second = sweep(*grids)
        return sweep(second, grids[0]), second

    return lambda a, b: jax.lax.fori_loop(0, pairs, pair, (a, b))[0]


def _jax_jacobi(u):
    return 0.2 * (u[1:-1, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] + u[2:, 1:-1] + u[:-2, 1:-1])


def _jax_heat(u):
    centre = u[1:-1, 1:-1, 1:-1]
    return (
        0.125 * (u[2:, 1:-1, 1:-1] - 2.0 * centre + u[:-2, 1:-1, 1:-1])
        + 0.125 * (u[1:-1, 2:, 1:-1] - 2.0 * centre + u[1:-1, :-2, 1:-1])
        + 0.125 * (u[1:-1, 1:-1, 2:] - 2.0 * centre + u[1:-1, 1:-1, :-2])
        + centre
    )


def _jax_diffusion(u, _, coeff):
    lap = 4.0 * u[1:-1, 1:-1] - (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])
    dx, dy = lap[1:, 1:-1] - lap[:-1, 1:-1], lap[1:-1, 1:] - lap[1:-1, :-1]
    flux_x = jnp.where(dx * (u[2:-1, 2:-2] - u[1:-2, 2:-2]) > 0.0, 0.0, dx)
    flux_y = jnp.where(dy * (u[2:-2, 2:-1] - u[2:-2, 1:-2]) > 0.0, 0.0, dy)
    return u[2:-2, 2:-2] - coeff * (flux_x[1:] - flux_x[:-1] + flux_y[:, 1:] - flux_y[:, :-1])


def _with_jax(function):
    """The same source, with `jax.numpy` as its `np`, there and in the functions beside it."""
    names = dict(function.__globals__, np=jnp)
    own = (each for each in function.__globals__.values() if isinstance(each, FunctionType))
    names |= {
        each.__name__: FunctionType(each.__code__, names) for each in own if each.__module__ == function.__module__
    }
    return names[function.__name__]


# They take arrays that JAX holds already, and give a new one where the original assigns to an argument.
JAX = {
    name: lambda *arrays, compiled=jax.jit(function): compiled(*arrays).block_until_ready()  # noqa: B008
    for name, function in {
        **{function.__name__: _with_jax(function) for function in (black_scholes, life, nbody, correlation)},
        "jacobi2d": _jax_alternating(_jax_jacobi, 50),
        "heat3d": _jax_alternating(_jax_heat, 25),
        "horizontal_diffusion": _jax_diffusion,
        "softmax": jax.nn.softmax,
        "residual_layernorm": _jax_layernorm,
        "atax": lambda a, x: (a @ x) @ a,
        "nearest_centre": _jax_nearest,
    }.items()
}
