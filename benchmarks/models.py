"""The benchmark models: fetched from the Hugging Face hub, or exported from PyTorch once and kept."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import platformdirs
from huggingface_hub import hf_hub_download

type Feed = dict[str, np.ndarray]
FOLDER = platformdirs.user_cache_path("dataflow-workbench-models")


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


@dataclass(frozen=True)
class Export:
    repo: str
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
}  # fmt: skip


def export(spec: Export, path: Path) -> None:
    import torch
    import transformers

    class OneOutput(torch.nn.Module):
        def __init__(self, model: torch.nn.Module) -> None:
            super().__init__()
            self.model = model

        def forward(self, inputs: tuple[torch.Tensor, ...]) -> torch.Tensor:
            return getattr(self.model(**dict(zip(spec.example, inputs, strict=True))), spec.output)

    model = getattr(transformers, spec.loader).from_pretrained(spec.repo)
    model.config.use_cache = False
    torch.onnx.export(
        OneOutput(getattr(model, spec.part) if spec.part else model).eval(),
        (tuple(torch.from_numpy(array) for array in spec.example.values()),),
        path,
        input_names=list(spec.example),
        output_names=[spec.output],
        dynamic_shapes=(tuple(spec.symbolic for _ in spec.example),),
        verbose=False,
    )


def model_path(name: str) -> Path:
    if name == "minilm":
        return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    if not (FOLDER / name).exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        unfinished = Path(tempfile.mkdtemp(dir=FOLDER))
        export(EXPORTS[name], unfinished / "model.onnx")
        unfinished.rename(FOLDER / name)
    return FOLDER / name / "model.onnx"


@dataclass(frozen=True)
class Case:
    model: str
    make_feed: Callable[..., Feed]
    sizes: tuple[int, ...]

    @property
    def name(self) -> str:
        return f"{self.model}-{'x'.join(map(str, self.sizes))}"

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
