"""How long it takes to save, reopen, export and verify optimised models, and how large the files are.

python -m benchmarks.saving [MODEL...]
"""

import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import workbench as wb
from benchmarks.models import model_path
from workbench.units import format_bytes

SIZES = {"resnet50": {"height": 224, "width": 224}}


def timed[Result](what: str, action: Callable[[], Result]) -> Result:
    start = time.perf_counter()
    result = action()
    print(f"  {what:8} {time.perf_counter() - start:6.2f} s")
    return result


def measure(name: str, folder: Path) -> None:
    ws = wb.load(model_path(name), sizes=SIZES.get(name))
    ws.optimize("cpu")
    print(f"{name}: {len(ws.history)} versions, {format_bytes(ws.cost(0).weight_bytes)} of weights")
    saved, exported = folder / f"{name}.wbench", folder / f"{name}.onnx"
    timed("save", lambda: ws.save(saved))
    reopened = timed("open", lambda: wb.Workspace.open(saved))
    report = timed("export", lambda: reopened.export(exported))
    same_code = reopened.compile().source == ws.compile().source
    print(timed("verify", reopened.verify))
    print(f"{format_bytes(saved.stat().st_size)} saved; the same code after reopening: {same_code}\n{report}")


if __name__ == "__main__":
    for model in sys.argv[1:] or ["minilm", "resnet50"]:
        with tempfile.TemporaryDirectory() as scratch:
            measure(model, Path(scratch))
