"""More array programs as NumPy users write them, at odd sizes, each with loops for numba."""

import math

import numba
import numpy as np
from numba import prange


def normal_cdf(x):
    k = 1.0 / (1.0 + 0.2316419 * np.abs(x))
    series = k * (0.31938153 + k * (-0.356563782 + k * (1.781477937 + k * (-1.821255978 + k * 1.330274429))))
    tail = np.exp(-0.5 * x * x) * 0.3989422804014327 * series
    return np.where(x > 0, 1.0 - tail, tail)


def black_scholes(price, strike, years):
    spread = 0.3 * np.sqrt(years)
    d = (np.log(price / strike) + 0.065 * years) / spread
    return price * normal_cdf(d) - strike * np.exp(-0.02 * years) * normal_cdf(d - spread)


def life(seeds):
    cells = (seeds > 0.5).astype(np.uint8)
    for _ in range(10):
        around = sum(np.roll(cells, (i, j), (0, 1)) for i in (-1, 0, 1) for j in (-1, 0, 1) if i or j)
        cells = ((around == 3) | ((cells == 1) & (around == 2))).astype(np.uint8)
    return cells


def nbody(places, masses):
    offset = places[None, :, :] - places[:, None, :]
    squares = np.sum(offset * offset, axis=2) + 0.01
    return np.sum(offset * (masses / (squares * np.sqrt(squares)))[:, :, None], axis=1)


def correlation(samples):
    scores = (samples - samples.mean(axis=0)) / samples.std(axis=0)
    return scores.T @ scores / len(samples)


def fdtd2d(ex, ey, hz):
    for _ in range(20):
        ey[1:] -= 0.5 * (hz[1:] - hz[:-1])
        ex[:, 1:] -= 0.5 * (hz[:, 1:] - hz[:, :-1])
        hz[:-1, :-1] -= 0.7 * (ex[:-1, 1:] - ex[:-1, :-1] + ey[1:, :-1] - ey[:-1, :-1])
    return hz


FURTHER_PROGRAMS = {
    black_scholes: (np.float64, [(2_000_003,)] * 3),
    life: (np.float32, [(1501, 2003)]),
    nbody: (np.float64, [(3001, 3), (3001,)]),
    correlation: (np.float32, [(5003, 701)]),
    fdtd2d: (np.float64, [(1203, 1501)] * 3),
}

loops = numba.njit(parallel=True, fastmath=True)


@numba.njit(fastmath=True, inline="always")
def _cdf(x):
    k = 1.0 / (1.0 + 0.2316419 * abs(x))
    series = k * (0.31938153 + k * (-0.356563782 + k * (1.781477937 + k * (-1.821255978 + k * 1.330274429))))
    tail = math.exp(-0.5 * x * x) * 0.3989422804014327 * series
    return 1.0 - tail if x > 0 else tail


@loops
def _black_scholes(price, strike, years, out):
    for i in prange(len(price)):
        spread = 0.3 * math.sqrt(years[i])
        d = (math.log(price[i] / strike[i]) + 0.065 * years[i]) / spread
        out[i] = price[i] * _cdf(d) - strike[i] * math.exp(-0.02 * years[i]) * _cdf(d - spread)
    return out


@numba.njit(inline="always")
def _lives(up, row, down, left, j, right):
    around = np.uint8(up[left] + up[j] + up[right] + row[left] + row[right] + down[left] + down[j] + down[right])
    return (around == 3) | ((row[j] == 1) & (around == 2))


@numba.njit
def _life_row(up, row, down, out):
    width = len(row)
    out[0] = _lives(up, row, down, width - 1, 0, 1)
    for j in range(width - 2):
        out[j + 1] = _lives(up, row, down, j, j + 1, j + 2)
    out[width - 1] = _lives(up, row, down, width - 2, width - 1, 0)


@loops
def _life_step(old, new):
    height = len(old)
    for i in prange(height):
        _life_row(old[(i + height - 1) % height], old[i], old[(i + 1) % height], new[i])


def _life(seeds):
    cells = (seeds > 0.5).view(np.uint8)
    spare = np.empty_like(cells)
    for _ in range(5):
        _life_step(cells, spare)
        _life_step(spare, cells)
    return cells


@numba.njit(parallel=True, fastmath=True, error_model="numpy")
def _nbody(places, masses):
    out, xs, ys, zs = np.empty_like(places), places[:, 0].copy(), places[:, 1].copy(), places[:, 2].copy()
    for i in prange(len(places)):
        ax = ay = az = 0.0
        for j in range(len(places)):
            x, y, z = xs[j] - xs[i], ys[j] - ys[i], zs[j] - zs[i]
            squares = x * x + y * y + z * z + 0.01
            pull = masses[j] / (squares * math.sqrt(squares))
            ax, ay, az = ax + x * pull, ay + y * pull, az + z * pull
        out[i, 0], out[i, 1], out[i, 2] = ax, ay, az
    return out


@loops
def _correlation(samples):
    count, width = samples.shape
    mean, squares, scores = np.zeros(width, np.float32), np.zeros(width, np.float32), np.empty_like(samples)
    for i in range(count):
        for j in range(width):
            mean[j] += samples[i, j] / np.float32(count)
    for i in range(count):
        for j in range(width):
            squares[j] += (samples[i, j] - mean[j]) * (samples[i, j] - mean[j])
    inverse = np.float32(1) / np.sqrt(squares)
    for i in prange(count):
        for j in range(width):
            scores[i, j] = (samples[i, j] - mean[j]) * inverse[j]
    return scores.T @ scores


@loops
def _fdtd2d(ex, ey, hz):
    height, width = hz.shape
    for _ in range(20):
        for i in prange(height):
            for j in range(width if i else 0):
                ey[i, j] -= 0.5 * (hz[i, j] - hz[i - 1, j])
            for j in range(width - 1):
                ex[i, j + 1] -= 0.5 * (hz[i, j + 1] - hz[i, j])
        for i in prange(height - 1):
            for j in range(width - 1):
                hz[i, j] -= 0.7 * (ex[i, j + 1] - ex[i, j] + ey[i + 1, j] - ey[i, j])
    return hz


FURTHER_NUMBA = {
    "black_scholes": lambda price, *rest: _black_scholes(price, *rest, np.empty_like(price)),
    "life": _life,
    "nbody": _nbody,
    "correlation": _correlation,
    "fdtd2d": _fdtd2d,
}
