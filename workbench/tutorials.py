"""What the notebooks share: real text as a model's inputs, the checks of exercises, and the record of an experiment."""

import platform
import re
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path

import numpy as np
import tokenizers

from workbench.frontends.onnx.source import hub_file
from workbench.tuning.calibration import host_machine
from workbench.units import counted, format_bytes, format_flops


class Tokenizer:
    """Turns texts into the inputs of a BERT-like model on the Hugging Face hub, padded with zeros to the longest."""

    def __init__(self, repository: str) -> None:
        loaded = tokenizers.Tokenizer.from_file(str(hub_file(repository, "tokenizer.json")))
        # Version 1 encodes only once it is compiled. Where transformers is installed, it may hold the version at 0.
        self._tokenizer = loaded.compile() if hasattr(loaded, "compile") else loaded

    def __call__(self, texts: Sequence[str]) -> dict[str, np.ndarray]:
        encoded = self._tokenizer.encode_batch(list(texts))
        longest = max(sum(each.attention_mask) for each in encoded)
        fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
        return {
            name: np.array([(getattr(each, field) + [0] * longest)[:longest] for each in encoded], np.int64)
            for name, field in fields.items()
        }


def checklist(goals: Mapping[str, object]) -> None:
    """Print which goals of an exercise are met.

    >>> checklist({"the same results": True, "half the bytes": False})
    ✓ the same results
    ✗ half the bytes
    Not yet.
    """
    for goal, met in goals.items():
        print("✓" if met else "✗", goal)
    print("Solved." if all(goals.values()) else "Not yet.")


def environment(*packages: str) -> str:
    """The hardware, and the versions of Python, the workbench, its compiler, NumPy and these packages."""
    machine = host_machine()
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = named[1] if named else "an unnamed processor"  # as on Arm
    names = ("dataflow-workbench", "ziglang", "numpy", *packages)
    return (
        f"{processor}, {counted(machine.cores, 'core')}, {8 * machine.vector_bytes}-bit vectors, "
        f"{format_flops(machine.flops_per_second)}/s, {format_bytes(machine.memory_bytes_per_second)}/s from memory\n"
        f"{platform.system()} on {platform.machine()}, Python {platform.python_version()}\n"
        + ", ".join(f"{name} {version(name)}" for name in names)
    )
