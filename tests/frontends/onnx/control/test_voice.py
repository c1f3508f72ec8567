"""A real model whose lengths depend on its data."""

import numpy as np
import pytest

import workbench as wb
from support import MACHINE, relative_error, run_onnxruntime
from workbench.frontends.onnx.source import hub_file

VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
# "Hello world." in the voice's phoneme numbers, without the start, the end and the padding between them.
HELLO_WORLD = [20, 59, 24, 120, 27, 100, 3, 35, 120, 62, 122, 24, 17, 10]


@pytest.mark.slow
def test_the_piper_voice_matches_onnx_runtime_at_any_length_with_one_compile(monkeypatch):
    path = hub_file(*VOICE)
    ws = wb.load(path, machine=MACHINE)
    ws.optimize("cpu")
    program = ws.compile("cpu")
    monkeypatch.setattr(program, "compile_segments", pytest.fail)
    for phonemes, slowness in [(HELLO_WORLD, 1.0), (HELLO_WORLD[:6], 1.4)]:
        ids = np.array([[1, 0, *(each for phoneme in phonemes for each in (phoneme, 0)), 2]])
        feed = {"input": ids, "input_lengths": np.array([ids.size]), "scales": np.float32([0, slowness, 0])}
        found, expected = program(feed)["output"], run_onnxruntime(path, feed)["output"]
        assert found.shape == expected.shape
        assert relative_error(found, expected) < 1e-4
