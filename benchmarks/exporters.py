"""Models straight from PyTorch's two exporters, optimised, against ONNX Runtime. It needs the `bench` extra.

python -m benchmarks.exporters              # both checks
python -m benchmarks.exporters generate     # GPT-2 writes 50 tokens with a key-value cache
python -m benchmarks.exporters encoder      # MiniLM through both exporters, fed by its tokenizer
"""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import numpy as np
import onnxruntime
import torch
import transformers

import workbench as wb
from benchmarks.measuring import ALLOWED_ERROR, relative_error
from benchmarks.models import HEAD_SIZE, HEADS, LAYERS, PAST, Feed, exported, model_path

GPT2, MINILM = "openai-community/gpt2", "sentence-transformers/all-MiniLM-L6-v2"
PRESENT = [name.replace("past", "present") for name in PAST]
TOKENS = 50

type Runner = Callable[[Feed], Feed]


class Decoder(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(GPT2)

    def forward(self, input_ids: torch.Tensor, past: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        cache = transformers.DynamicCache()
        for layer in range(LAYERS):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = self.model(input_ids=input_ids, past_key_values=cache, use_cache=True).logits
        return logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))


class Encoder(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = transformers.AutoModel.from_pretrained(MINILM)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state


def export_decoder(path: Path) -> None:
    example = torch.ones(2, 3, dtype=torch.int64), [torch.zeros(2, HEADS, 5, HEAD_SIZE) for _ in PAST]
    shapes = {0: "batch_size", 1: "new_length"}, [{0: "batch_size", 2: "past_length"} for _ in PAST]
    names = {"input_names": ["input_ids", *PAST], "output_names": ["logits", *PRESENT]}
    torch.onnx.export(Decoder().eval(), example, path, dynamic_shapes=shapes, verbose=False, **names)


def export_encoder(path: Path, dynamo: bool) -> None:
    example = torch.ones(2, 4, dtype=torch.int64), torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0]])
    inputs = ["input_ids", "attention_mask"]
    axes = {name: {0: "batch_size", 1: "sequence_length"} for name in inputs}
    options = {"input_names": inputs, "output_names": ["hidden"], "dynamic_shapes" if dynamo else "dynamic_axes": axes}
    torch.onnx.export(Encoder().eval(), example, path, dynamo=dynamo, verbose=False, **options)


def runtime(path: Path) -> Runner:
    session = onnxruntime.InferenceSession(path)
    inputs, outputs = ([each.name for each in side] for side in (session.get_inputs(), session.get_outputs()))
    return lambda feed: dict(zip(outputs, session.run(None, {name: feed[name] for name in inputs}), strict=True))


def optimised(path: Path, **sizes: int) -> wb.Workspace:
    ws = wb.load(path, sizes=sizes)
    ws.optimize("cpu")
    return ws


def greedy(run: Runner, prompt: np.ndarray) -> tuple[np.ndarray, float]:
    """The logits behind each new token, and the median time for one."""
    feed = {"input_ids": prompt} | {name: np.zeros((1, HEADS, 0, HEAD_SIZE), np.float32) for name in PAST}
    logits, seconds = [], []
    for _ in range(TOKENS):
        start = time.perf_counter()
        outputs = run(feed)
        seconds.append(time.perf_counter() - start)
        logits.append(outputs["logits"][0, -1])
        feed = {past: outputs[present] for past, present in zip(PAST, PRESENT, strict=True)}
        feed["input_ids"] = logits[-1].argmax().reshape(1, 1)
    return np.stack(logits), float(np.median(seconds))


def generate() -> bool:
    path, tokenizer = model_path("gpt2_step"), transformers.AutoTokenizer.from_pretrained(GPT2)
    prompt = tokenizer("A compiler is a program that", return_tensors="np")["input_ids"]
    expected, their_seconds = greedy(runtime(path), prompt)
    program = optimised(path, batch_size=1, new_length=1, past_length=32).compile("cpu")
    with mock.patch.object(program, "compile_segments", wraps=program.compile_segments) as compiles:
        found, seconds = greedy(program, prompt)
    same, error = bool((found.argmax(1) == expected.argmax(1)).all()), relative_error(found, expected)
    print(repr(tokenizer.decode(found.argmax(1))))
    print(f"{program}".partition(",")[0] + f">: same tokens {same}, error {error:.1e}")
    print(f"{compiles.call_count} compiles; {seconds * 1e3:.1f} ms a token, ONNX Runtime {their_seconds * 1e3:.1f} ms")
    return same and not compiles.called and error < ALLOWED_ERROR


def encoder() -> bool:
    sentences = ["Short.", "A rather longer sentence, so that the others are padded.", "One more"]
    feed = transformers.AutoTokenizer.from_pretrained(MINILM)(sentences, padding=True, return_tensors="pt")
    errors = []
    for name, dynamo in (("dynamo", True), ("torchscript", False)):
        path = exported(f"minilm-{name}", lambda path, dynamo=dynamo: export_encoder(path, dynamo))
        expected = runtime(path)({key: tensor.numpy() for key, tensor in feed.items()})["hidden"]
        ws = optimised(path)
        errors.append(relative_error(ws.compile("cpu")(feed)["hidden"], expected))
        print(f"{name}: {len(ws.history[0].graph.nodes)} nodes to {len(ws.graph.nodes)}, error {errors[-1]:.1e}")
    return max(errors) < ALLOWED_ERROR


if __name__ == "__main__":
    checks = {"generate": generate, "encoder": encoder}
    passed = [checks[name]() for name in sys.argv[1:] or checks]
    sys.exit(not all(passed))
