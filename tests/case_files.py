"""The models in `tests/cases`, and their stored inputs and outputs."""

from pathlib import Path

import onnx

CASES = sorted(path.parent for path in Path(__file__).with_name("cases").glob("*/model.onnx"))
TOLERANCES = {"rtol": 1e-3, "atol": 1e-4}


def _tensors(folder, kind):
    paths = sorted(folder.glob(f"{kind}_*.pb"), key=lambda path: int(path.stem.rpartition("_")[2]))
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in map(onnx.load_tensor, paths)}


def data_sets(case):
    found = [(_tensors(folder, "input"), _tensors(folder, "output")) for folder in sorted(case.glob("*_data_set_*"))]
    assert found
    return found
