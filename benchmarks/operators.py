"""Single operators against ONNX Runtime, on one thread: `python -m benchmarks.operators [WORD...]`."""

import sys
from functools import partial
from typing import Any

import numpy as np
import onnxruntime
from onnx import ModelProto, helper, numpy_helper

import workbench as wb
from benchmarks.measuring import relative_error, take_turns

_rng = np.random.default_rng(0)


def normal(*shape: int) -> np.ndarray:
    return _rng.standard_normal(shape, np.float32)


def codes(dtype: type, *shape: int) -> np.ndarray:
    return _rng.integers(0, 64, shape).astype(dtype)


# The operator, its first input, its constant inputs and its attributes.
CASES: dict[str, tuple[str, np.ndarray, list[Any], dict[str, Any]]] = {
    "ConvTranspose 1-D, stride 8": (
        "ConvTranspose",
        normal(1, 256, 200),
        [normal(256, 128, 16)],
        {"strides": [8], "pads": [4, 4]},
    ),
    "ConvTranspose 2-D, stride 2": (
        "ConvTranspose",
        normal(1, 128, 32, 32),
        [normal(128, 64, 4, 4)],
        {"strides": [2, 2], "pads": [1] * 4},
    ),
    "Resize nearest x2": ("Resize", normal(1, 64, 80, 80), [None, np.float32([1, 1, 2, 2])], {}),
    "Resize linear x2": ("Resize", normal(1, 64, 80, 80), [None, np.float32([1, 1, 2, 2])], {"mode": "linear"}),
    "GridSample": ("GridSample", normal(1, 32, 64, 64), [normal(1, 64, 64, 2) / 2], {}),
    "TopK 50 of 50,257": ("TopK", normal(1, 50257), [np.int64([50])], {}),
    "TopK 2 of 64, 1,024 rows": ("TopK", normal(1024, 64), [np.int64([2])], {}),
    "ArgMax of 50,257": ("ArgMax", normal(8, 50257), [], {"axis": 1}),
    "Softplus": ("Softplus", normal(256, 1024), [], {}),
    "Elu": ("Elu", normal(256, 1024), [], {}),
    "Mish": ("Mish", normal(256, 1024), [], {}),
    "STFT 400": ("STFT", normal(1, 48000, 1), [np.int64(160), normal(400)], {}),
    "MatMulInteger": ("MatMulInteger", codes(np.uint8, 128, 384), [codes(np.int8, 384, 1536), np.uint8(3)], {}),
}


def model_of(op: str, x: np.ndarray, constants: list[Any], attributes: dict[str, Any]) -> ModelProto:
    names = ["" if each is None else f"c{place}" for place, each in enumerate(constants)]
    outputs = ["y", "indices"] if op == "TopK" else ["y"]
    graph = helper.make_graph(
        [helper.make_node(op, ["x", *names], outputs, **attributes)],
        op,
        [helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)],
        list(map(helper.make_empty_tensor_value_info, outputs)),
        [numpy_helper.from_array(np.asarray(each), name) for name, each in zip(names, constants, strict=True) if name],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)


def main() -> None:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    print("| Case | workbench, ms | ONNX Runtime, ms | Relative difference |\n| --- | --- | --- | --- |")
    for name, case in CASES.items():
        if any(word in name for word in sys.argv[1:] or [""]):
            model, feed = model_of(*case), {"x": case[1]}
            ws = wb.load(model)
            ws.optimize("cpu")
            ours = partial(ws.compile("cpu", threads=1), feed)
            theirs = partial(onnxruntime.InferenceSession(model.SerializeToString(), options).run, None, feed)
            difference = relative_error(ours()["y"], theirs()[0])
            seconds = take_turns({"ours": ours, "theirs": theirs}, rounds=2)
            print(f"| {name} | {seconds['ours'] * 1e3:.3g} | {seconds['theirs'] * 1e3:.3g} | {difference:.0e} |")


if __name__ == "__main__":
    main()
