import numpy as np
import pytest
from single_node import fed, node_model

import workbench as wb
from support import MACHINE, normal

EXACT = {"rtol": 1e-10, "atol": 1e-10}


def parts(spectrum):
    return np.stack([spectrum.real, spectrum.imag], -1)


@pytest.mark.parametrize("length", [1, 7, 67, 400])
def test_dft(check, length):
    x = fed(2, length, 3, 2, dtype=np.float64)
    signal = x.array @ [1, 1j]
    check("DFT", x, opset=17, expected=[parts(np.fft.fft(signal, axis=1))], **EXACT)
    check("DFT", x, np.int64(5), np.int64(-3), inverse=1, expected=[parts(np.fft.ifft(signal, 5, axis=1))], **EXACT)


@pytest.mark.parametrize("length", [9, 128])
def test_real_transforms(check, length):
    x = fed(3, 20, 1, dtype=np.float64)
    check("DFT", x, np.int64(length), onesided=1, expected=[parts(np.fft.rfft(x.array[..., 0], length))], **EXACT)
    half = fed(3, length // 2 + 1, 2, dtype=np.float64)
    expected = np.fft.irfft(half.array @ [1, 1j], length)[..., None]
    check("DFT", half, np.int64(length), onesided=1, inverse=1, expected=[expected], **EXACT)


def test_a_long_transform_is_not_quadratic():
    model, _ = node_model("DFT", fed(1, 1 << 15, 2))
    assert wb.load(model, machine=MACHINE).cost().flops < 1000 * (1 << 15)


def test_stft(check):
    check("STFT", fed(2, 300, 1), np.int64(40), normal(128), atol=1e-3)
