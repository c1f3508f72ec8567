import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from onnx.reference import ReferenceEvaluator
from single_node import Fed, fed, node_model
from tokenizers import Tokenizer

import workbench as wb
from support import MACHINE, normal, relative_error, run_onnxruntime
from workbench.frontends.onnx.operators.packed import FORMATS


def codes(*shape, dtype=np.uint8):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max, shape, dtype, endpoint=True)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16])
def test_quantize_rounds_to_even_and_saturates(check, dtype):
    x = np.float32([*np.arange(-9, 9) / 4, 1e9, -1e9, np.inf, -np.inf])
    check("QuantizeLinear", Fed(x), np.float32(0.5), dtype(3), opset=21)


def test_scales_by_axis_and_by_block(check):
    check("QuantizeLinear", fed(3, 4, 5), abs(normal(3)) / 20, codes(3), axis=0, opset=13)
    check("DequantizeLinear", Fed(codes(3, 7)), normal(3, 2), codes(3, 2), axis=1, block_size=4, opset=21)
    check("DequantizeLinear", Fed(codes(3, 7, dtype=np.int32)), np.float32(0.3), opset=10)


@pytest.mark.parametrize(
    "x", [normal(4, 9), abs(normal(7)), np.zeros(3, np.float32)], ids=["signed", "positive", "zero"]
)
def test_dynamic_quantize(check, x):
    check("DynamicQuantizeLinear", Fed(x), outputs=3)


def test_integer_products_are_exact(check):
    a, b, a_zero, b_zero = codes(2, 5, 700), codes(700, 6, dtype=np.int8), codes(5), codes(6, dtype=np.int8)
    expected = (a.astype(np.int32) - a_zero[:, None]) @ (b.astype(np.int32) - b_zero)
    check("MatMulInteger", Fed(a), b, a_zero, b_zero, expected=[expected])
    check("ConvInteger", Fed(codes(2, 4, 6, 5)), codes(6, 2, 3, 3), np.uint8(100), np.uint8(7), group=2, pads=[1] * 4)


@pytest.mark.parametrize("left", [np.uint8, np.int8])
@pytest.mark.parametrize("right", [np.uint8, np.int8])
def test_integer_products_of_each_signedness(check, left, right):
    a, b = codes(5, 70, dtype=left), codes(70, 19, dtype=right)
    wide_a, wide_b = a.astype(np.int32), b.astype(np.int32)
    check("MatMulInteger", Fed(a), b, Fed(left(9)), right(100), expected=[(wide_a - 9) @ (wide_b - 100)])
    check("MatMulInteger", Fed(a[0]), Fed(b), expected=[wide_a[0] @ wide_b])


def test_quantized_products(check):
    x, result = (Fed(codes(2, 4, 6, 5)), np.float32(0.02), np.uint8(120)), (np.float32(0.11), np.uint8(100))
    scales = abs(normal(3)) / 50
    weights = codes(3, 4, 3, 3), scales, np.uint8([128] * 3)
    check("QLinearConv", *x, *weights, *result, np.int32([500, -900, 3]), pads=[1, 0, 1, 2], strides=[2, 1])
    check("QLinearMatMul", *x, codes(5, 3), scales, codes(3), *result)


@pytest.mark.parametrize("name", FORMATS)
def test_gguf_blocks(check, name):
    elements, size, _ = FORMATS[name]
    payload, attributes = Fed(codes(6 * size)), {"format": f"gguf:{name}", "shape": [2, 3 * elements], "opset": 29}
    model, feed = node_model("DequantizePacked", payload, **attributes)
    with np.errstate(all="ignore"):
        expected = ReferenceEvaluator(model).run(None, feed)
    check("DequantizePacked", payload, expected=expected, rtol=0, atol=0, **attributes)


@pytest.mark.slow
def test_quantized_minilm():
    repository = "Xenova/all-MiniLM-L6-v2"
    path = hf_hub_download(repository, "onnx/model_quantized.onnx")
    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))
    tokenizer.enable_padding()
    rows = tokenizer.encode_batch(["A graph of maps moves less data once it is fused.", "The weather is fine."])
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    feed = {name: np.int64([getattr(row, field) for row in rows]) for name, field in fields.items()}
    ws = wb.load(path, machine=MACHINE)
    ws.optimize("cpu")
    (found,) = ws.compile("cpu")(feed).values()
    (expected,) = run_onnxruntime(path, feed).values()
    (unquantized,) = run_onnxruntime(hf_hub_download(repository, "onnx/model.onnx"), feed).values()
    # A last bit can tip a value into the next of 256 steps, so the measure is the quantisation's own error.
    assert relative_error(found, expected) < 0.1 * relative_error(expected, unquantized)
