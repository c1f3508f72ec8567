"""Real models against ONNX Runtime, as loaded and optimised, at odd sizes and with padded masks."""

import pytest

import workbench as wb
from benchmarks.models import EXPORTS, image, model_path, spectrogram, token_ids, tokens
from support import MACHINE, labels, relative_error, run_onnxruntime
from workbench.backends import cache

pytestmark = pytest.mark.slow

# The feeds, and how many of each label the optimised graph must have: proof that the fusions happened.
MODELS = {
    "minilm": ([tokens(3, 41), tokens(1, 1), tokens(2, 200)], {"attention": 6, "layer_norm": 13, "gelu": 6}, 57),
    "bert": ([tokens(3, 41), tokens(1, 128)], {"attention": 12, "layer_norm": 25, "gelu": 12}, 111),
    "resnet50": ([image(1, 200, 264), image(2, 97, 65)], {"conv": 53, "relu": 49}, 84),
    "gpt2": ([token_ids(2, 19)], {"attention": 12, "gelu": 12, "magnitudes": 12, "reach": 12}, 89 + 24),
    "vit": ([image(1, 224, 224)], {"attention": 12, "conv": 1}, 114),
    "whisper": ([spectrogram(1)], {"attention": 4, "conv": 2}, 40),
}


@pytest.mark.parametrize("name", MODELS)
def test_model_matches_onnx_runtime(name, tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path))  # tests in other processes write to the shared one
    if name in EXPORTS:
        pytest.importorskip("transformers", reason="exporting this model needs the `bench` extra")
    feeds, operators, most_kernels = MODELS[name]
    expected = [run_onnxruntime(model_path(name), feed) for feed in feeds]
    ws = wb.load(model_path(name), machine=MACHINE)
    programs = [ws.compile("cpu")]
    ws.optimize("cpu")
    programs.append(ws.compile("cpu"))

    parts = [part for label in labels(ws) for part in label.split("+")]
    assert {label: parts.count(label) for label in operators} == operators
    assert len(ws.graph.nodes) <= most_kernels
    compiled = set(cache.folder().rglob("*"))
    assert compiled
    for program in programs:
        for feed, outputs in zip(feeds, expected, strict=True):
            for output, array in program(feed).items():
                assert relative_error(array, outputs[output]) < 1e-4
    assert set(cache.folder().rglob("*")) == compiled, "a new size must need no compile"


def test_minilm_from_the_hub_on_the_reference_evaluator():
    feed = tokens(2, 9)
    ws = wb.load("hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx", machine=MACHINE)
    found, expected = ws.compile("reference")(feed), run_onnxruntime(model_path("minilm"), feed)
    assert relative_error(found["last_hidden_state"], expected["last_hidden_state"]) < 1e-4
    with pytest.raises(wb.WorkbenchError, match=r"512.*sequence_length = 513"):
        ws.compile("reference")(tokens(1, 513))
