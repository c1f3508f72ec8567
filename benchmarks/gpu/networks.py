"""The benchmark models, built from their configuration with seeded random weights, so that nothing is downloaded."""

import fcntl
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import workbench as wb
from benchmarks.models import EXPORTS, FOLDER, Case, export, image, tokens
from workbench.backends.program import find_sizes

CASES = {
    case.name: case
    for case in [
        Case("minilm", tokens, (1, 128)),
        Case("bert", tokens, (1, 128)),
        Case("bert", tokens, (8, 512)),
        Case("resnet50", image, (1, 224, 224)),
        Case("resnet50", image, (32, 224, 224)),
    ]
}
SPECS = {"minilm": EXPORTS["bert"], "bert": EXPORTS["bert"], "resnet50": EXPORTS["resnet50"]}
# What differs from the defaults in transformers, which are BERT-base and ResNet-50.
CONFIGURATIONS: dict[str, dict[str, Any]] = {
    "minilm": {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536},
    "bert": {},
    "resnet50": {"num_labels": 1000},
}


def network(name: str) -> Any:
    """The PyTorch model, on the host. Every process builds the same one."""
    import torch

    torch.manual_seed(0)
    with torch.no_grad():
        model = (_resnet if name == "resnet50" else _encoder)(CONFIGURATIONS[name])
    return model.eval().requires_grad_(False)


def _encoder(settings: dict[str, Any]) -> Any:
    from transformers import BertConfig, BertModel

    # With the default spread of 0.02 attention is nearly uniform, which would hide mistakes in it.
    config = BertConfig(**settings, initializer_range=0.04, use_cache=False, attn_implementation="sdpa")
    return _with_random_vectors(BertModel(config, add_pooling_layer=False))


def _resnet(settings: dict[str, Any]) -> Any:
    import torch
    from transformers import ResNetConfig, ResNetForImageClassification

    model = _with_random_vectors(ResNetForImageClassification(ResNetConfig(**settings)))
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0  # the statistics become those of the one batch below
            if name.endswith("layer.2.normalization"):
                module.weight *= 0.25  # as after training, a residual branch is a small correction
    model.train()(torch.from_numpy(image(2, 224, 224, seed=2)["pixel_values"]))
    return model


def _with_random_vectors(model: Any) -> Any:
    """Biases start at 0 and gains at 1, where an exporter may drop them and a compiler could ignore them."""
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter += parameter.new_empty(len(parameter)).normal_(std=0.1)
    return model


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """One process at a time."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def default_folder() -> Path:
    """Other versions may draw other weights from the same seed."""
    return FOLDER / f"random-{version('torch')}-{version('transformers')}"


def exported(name: str, folder: Path | None = None) -> Path:
    """`folder/name/model.onnx`, which is exported unless it is there or another process is at it."""
    folder = Path(folder or default_folder())
    with locked(folder / f"{name}.lock"):
        if not (folder / name).exists():
            unfinished = Path(tempfile.mkdtemp(dir=folder))
            with tempfile.TemporaryDirectory() as weights, warnings.catch_warnings(action="ignore"):
                network(name).save_pretrained(weights)
                export(replace(SPECS[name], repo=weights), unfinished / "model.onnx")
            unfinished.rename(folder / name)
    return folder / name / "model.onnx"


def workspace(case: str, folder: Path | None = None, machine: str | None = None) -> wb.Workspace:
    """As loaded, with the sizes of one of `CASES`."""
    ws = wb.load(exported(CASES[case].model, folder), machine=machine)
    ws.sizes = find_sizes(ws.graph, CASES[case].feed())
    return ws


def export_job(name: str, folder: Path) -> Callable[[], None]:
    """For a worker: nothing is left to time."""
    exported(name, folder)
    return lambda: None
