"""What the device reaches at best: a large copy, and a large float16 product, both through PyTorch."""

from collections.abc import Callable

from benchmarks.gpu.contest import medians

_COPIED_BYTES, _SIDE = 1 << 31, 8192


def prepare() -> Callable[[], str]:
    import torch

    source, target = torch.rand(2, _COPIED_BYTES // 4, device="cuda")
    a, b, product = torch.randn(3, _SIDE, _SIDE, dtype=torch.float16, device="cuda")
    calls = {"copy": lambda: target.copy_(source), "product": lambda: torch.mm(a, b, out=product)}

    def measure() -> str:
        seconds = medians(calls)
        return (
            f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}: "
            f"a copy reads and writes {2 * _COPIED_BYTES / seconds['copy'] / 1e12:.2f} TB/s, "
            f"and a float16 product reaches {2 * _SIDE**3 / seconds['product'] / 1e12:.0f} Tflop/s."
        )

    return measure
