"""Quantities as people read them: three significant digits and a unit."""

import math


def _scaled(value: float, units: list[str], first_power: int = 0) -> str:
    rounded = float(f"{value:.3g}")
    power = math.floor(math.log10(abs(rounded)) / 3) if rounded else 0
    step = min(max(power - first_power, 0), len(units) - 1)
    return f"{rounded / 1000.0 ** (step + first_power):.4g} {units[step]}"


def format_bytes(count: float) -> str:
    """
    >>> format_bytes(24_000_000), format_bytes(999_999), format_bytes(0)
    ('24 MB', '1 MB', '0 B')
    """
    return _scaled(count, ["B", "kB", "MB", "GB", "TB", "PB"])


def format_flops(count: float) -> str:
    return _scaled(count, ["flop", "kflop", "Mflop", "Gflop", "Tflop", "Pflop"])


def format_seconds(seconds: float) -> str:
    """
    >>> format_seconds(0.01084), format_seconds(-2e-6)
    ('10.8 ms', '-2 µs')
    """
    return _scaled(seconds, ["ns", "µs", "ms", "s"], first_power=-3)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
