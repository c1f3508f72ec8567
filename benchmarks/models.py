"""The benchmark models: fetched from the Hugging Face hub, or exported from PyTorch once and kept."""

import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
from huggingface_hub import hf_hub_download

type Feed = dict[str, np.ndarray]
FOLDER = platformdirs.user_cache_path("dataflow-workbench-models")
MINILM_FILES = {"minilm": "onnx/model.onnx", "minilm_int8": "onnx/model_quantized.onnx"}
LAYERS, HEADS, HEAD_SIZE = 12, 12, 64  # of GPT-2
PAST = [f"past.{layer}.{part}" for layer in range(LAYERS) for part in ("key", "value")]


def tokens(batch: int, length: int, seed: int = 0) -> Feed:
    """Random tokens; every row after the first is padded to a shorter length."""
    rng = np.random.default_rng(seed)
    lengths = np.array([length, *rng.integers(1, length + 1, batch - 1)])
    mask = (np.arange(length) < lengths[:, None]).astype(np.int64)
    ids = rng.integers(1000, 30000, (batch, length)) * mask
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def token_ids(batch: int, length: int, seed: int = 0) -> Feed:
    return {"input_ids": np.random.default_rng(seed).integers(0, 50000, (batch, length))}


def image(batch: int, height: int, width: int, seed: int = 0) -> Feed:
    return {"pixel_values": np.random.default_rng(seed).standard_normal((batch, 3, height, width), np.float32)}


def spectrogram(batch: int, seed: int = 0) -> Feed:
    return {"input_features": np.random.default_rng(seed).standard_normal((batch, 80, 3000), np.float32)}


def waveform(batch: int, samples: int, seed: int = 0) -> Feed:
    return {"input_values": np.random.default_rng(seed).standard_normal((batch, samples), np.float32)}


def next_token(batch: int, past_length: int, seed: int = 0) -> Feed:
    """One step of GPT-2, with a key-value cache."""
    rng = np.random.default_rng(seed)
    cache = {name: rng.standard_normal((batch, HEADS, past_length, HEAD_SIZE), np.float32) for name in PAST}
    return token_ids(batch, 1, seed) | cache


@dataclass(frozen=True)
class Export:
    repo: str  # without one, the weights are random
    loader: str
    output: str
    example: Feed
    symbolic: dict[int, str]
    part: str = ""


EXPORTS = {
    "bert": Export("google-bert/bert-base-uncased", "AutoModel", "last_hidden_state", tokens(2, 24),
                   {0: "batch_size", 1: "sequence_length"}),
    "gpt2": Export("openai-community/gpt2", "AutoModelForCausalLM", "logits", token_ids(2, 24),
                   {0: "batch_size", 1: "sequence_length"}),
    "resnet50": Export("microsoft/resnet-50", "AutoModelForImageClassification", "logits", image(2, 224, 224),
                       {0: "batch_size", 2: "height", 3: "width"}),
    "vit": Export("google/vit-base-patch16-224", "AutoModelForImageClassification", "logits", image(2, 224, 224),
                  {0: "batch_size"}),
    "whisper": Export("openai/whisper-tiny", "AutoModel", "last_hidden_state", spectrogram(2), {0: "batch_size"},
                      part="encoder"),
    "dinov2": Export("facebook/dinov2-small", "AutoModel", "last_hidden_state", image(2, 182, 266), {0: "batch_size"}),
    "wav2vec2": Export("facebook/wav2vec2-base-960h", "AutoModelForCTC", "logits", waveform(2, 37001),
                       {0: "batch_size"}),
    "mobilenet": Export("", "MobileNetV2ForImageClassification", "logits", image(2, 200, 264), {0: "batch_size"}),
}  # fmt: skip


def torch_module(spec: Export) -> Any:
    import torch
    import transformers

    class OneOutput(torch.nn.Module):
        def __init__(self, model: torch.nn.Module) -> None:
            super().__init__()
            self.model = model

        def forward(self, inputs: tuple[torch.Tensor, ...]) -> torch.Tensor:
            return getattr(self.model(**dict(zip(spec.example, inputs, strict=True))), spec.output)

    loader = getattr(transformers, spec.loader)
    torch.manual_seed(0)
    model = loader.from_pretrained(spec.repo) if spec.repo else loader(loader.config_class(num_labels=1000))
    for weights in () if spec.repo else model.parameters():
        if weights.ndim > 1:  # the default is so small that the activations vanish
            torch.nn.init.kaiming_normal_(weights)
    model.config.use_cache = False
    return OneOutput(getattr(model, spec.part) if spec.part else model).eval()


def export(spec: Export, path: Path) -> None:
    import torch

    torch.onnx.export(
        torch_module(spec),
        (tuple(torch.from_numpy(array) for array in spec.example.values()),),
        path,
        input_names=list(spec.example),
        output_names=[spec.output],
        dynamic_shapes=(tuple(spec.symbolic for _ in spec.example),),
        verbose=False,
    )


def exported(name: str, write: Callable[[Path], None]) -> Path:
    if not (FOLDER / name).exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        unfinished = Path(tempfile.mkdtemp(dir=FOLDER))
        with warnings.catch_warnings(action="ignore"):
            write(unfinished / "model.onnx")
        unfinished.rename(FOLDER / name)
    return FOLDER / name / "model.onnx"


def _export_decoder(path: Path) -> None:
    from benchmarks.exporters import export_decoder  # which imports PyTorch

    export_decoder(path)


def model_path(name: str) -> Path:
    if name in MINILM_FILES:
        return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", MINILM_FILES[name]))
    return exported(name, _export_decoder if name == "gpt2_step" else partial(export, EXPORTS[name]))


@dataclass(frozen=True)
class Case:
    model: str
    make_feed: Callable[..., Feed]
    sizes: tuple[int, ...]

    @property
    def name(self) -> str:
        return f"{self.model}-{'x'.join(map(str, self.sizes))}"

    @property
    def is_quantised(self) -> bool:
        return self.model.endswith("int8")

    def feed(self, seed: int = 0) -> Feed:
        return self.make_feed(*self.sizes, seed=seed)


STANDARD = [
    Case("minilm", tokens, (1, 16)),
    Case("minilm", tokens, (1, 128)),
    Case("minilm", tokens, (8, 256)),
    Case("bert", tokens, (1, 128)),
    Case("gpt2", token_ids, (1, 128)),
    Case("resnet50", image, (1, 224, 224)),
    Case("vit", image, (1, 224, 224)),
    Case("whisper", spectrogram, (1,)),
]
ODD = [Case("minilm", tokens, (3, 41)), Case("bert", tokens, (3, 41)), Case("resnet50", image, (1, 200, 264))]
SERVING = [Case("minilm_int8", tokens, (1, 128)), Case("gpt2_step", next_token, (1, 64))]
FURTHER = [
    Case("dinov2", image, (1, 182, 266)),
    Case("wav2vec2", waveform, (1, 37001)),
    Case("mobilenet", image, (1, 200, 264)),
]
GROUPS = {"standard": STANDARD, "odd": ODD, "serving": SERVING, "further": FURTHER}
CASES = {case.name: case for group in GROUPS.values() for case in group}
