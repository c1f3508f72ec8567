"""Writes `docs/operators.md` from the registry, ONNX's schemas and the list of failing node tests."""

from collections import Counter, defaultdict
from pathlib import Path

import onnx
from node_tests import cases, expected_failures

from workbench.frontends.onnx.control.opaque import INTERPRETERS
from workbench.frontends.onnx.registry import registered

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"
OLDEST_OPSET = 7
DOMAINS = ("", "ai.onnx.preview", "ai.onnx.preview.training")
NOTES = {
    "DFT": "Quadratic in a length that is symbolic, and in its prime factors above 32.",
    "DequantizePacked": "Refuses the IQ1, IQ2 and IQ3 formats, which need codebooks.",
    "Det": "Matrices of up to 256 rows. A symbolic number of rows is compiled for each value.",
    "Dropout": "The identity, unless `training_mode` is true.",
    "Hardmax": "Flattens from `axis` on before opset 13.",
    "LogSoftmax": "Flattens from `axis` on before opset 13.",
    "STFT": "As DFT.",
    "Softmax": "Flattens from `axis` on before opset 13.",
    "Squeeze": "Without `axes`, compiled again for each shape, as the rank depends on it.",
    "TopK": "Always sorted. NaN is the greatest value, and ties go to the lower index.",
}

TEMPLATE = """\
# ONNX operators

<!-- Written by `python tests/write_docs.py`, from tests/operator_page.py. Edit that, not this. -->

Models of opset {oldest} to {newest} load, each operator with the meaning that it has in the model's opset.

## ONNX's node tests

onnx {version} has {total:,} node tests.

| Target | Pass | Share | Command |
| --- | --- | --- | --- |
{results}

`python tests/sanitize.py` runs the generated code of the same tests under AddressSanitizer; it needs gcc.
`tests/node_failures.toml` names the tests that fail:

| Tests | Such as | Why |
| --- | --- | --- |
{failures}

## The `onnx.backend` interface

`workbench.onnx_backend` has `prepare`, `run_model`, `run_node` and `supports_device`. Their options are `target`
(`"cpu"`), `optimize` (`True`), `threads` and `machine`.

```python
import numpy as np, onnx
from workbench import onnx_backend

node = onnx.helper.make_node("TopK", ["x", "k"], ["values", "indices"])
result = onnx_backend.run_node(node, [np.float32([3, 9, 4]), np.int64([2])])
assert result.indices.tolist() == [1, 2]
```

## Numbers

- Sums, products of matrices, norms and activations of float16 and bfloat16 compute in float32 and round once.
- Products of quantised tensors are exact, in int32.
- Random operators hash a seed and each element's position, so a node draws the same numbers on every target and at
  every thread count. Each trip of a loop draws afresh, and nodes without a `seed` are independent of each other. Those
  also draw afresh on each run, except within `with wb.seeded(n):`; a node with a `seed` repeats its numbers.

An input whose element type its operator does not take is refused, unless the newest opset admits it.

## Where ONNX Runtime differs

These follow ONNX's specification.

| Case | Here | ONNX Runtime |
| --- | --- | --- |
| `Slice` backwards, with 2**63 - 1 as its end | Empty | Runs to the first element |
| `MaxPool` with `auto_pad="VALID"` and `ceil_mode` | Whole windows only | Adds a partial window |
| `MaxPool` with `auto_pad="SAME_LOWER"` and dilations | `ceil(extent / stride)` results | May give fewer |
| `NonZero` of a scalar | No rows | One row |
| Linear `Resize` whose scales are not 1 but keep the whole shape | Resamples | Copies |

## Operators

*Kernels* are generated code. A *function body* is ONNX's own definition in other operators, inlined. The *driver*
is Python, which runs between native segments. A node whose shape or axes arrive as data is compiled when their values
are known.

| Operator | Versions | Runs as | Notes |
| --- | --- | --- | --- |
{operators}
"""


def _runs_as(schema):
    if not (lowerings := registered().get((schema.domain, schema.name))):
        return "function body" if schema.has_function or schema.has_context_dependent_function else "**not supported**"
    function = lowerings[max(lowerings)].function
    if ".control." in getattr(function, "__module__", ""):
        return "driver" if schema.name in INTERPRETERS else "driver and kernels"
    return "kernels"


def _operators():
    history = defaultdict(list)
    for schema in sorted(onnx.defs.get_all_schemas_with_history(), key=lambda schema: schema.since_version):
        if schema.domain in DOMAINS:
            history[schema.domain, schema.name].append(schema)
    for (domain, name), schemas in sorted(history.items()):
        versions = [schema.since_version for schema in schemas]
        first = max((version for version in versions if version <= OLDEST_OPSET), default=0)
        listed = ", ".join(str(version) for version in versions if version >= first)
        yield f"| {f'{domain}.{name}'.lstrip('.')} | {listed} | {_runs_as(schemas[-1])} | {NOTES.get(name, '')} |"


def page():
    total, results = len(cases()), []
    for target, when in (("reference", "as loaded"), ("cpu", "after `optimize`")):
        passed = total - len(expected_failures(target))
        command = f"`python tests/node_tests.py {target}`"
        results.append(f"| `{target}`, {when} | {passed:,} | {passed / total:.1%} | {command} |")
    reasons = expected_failures("reference") | expected_failures("cpu")
    examples = {reason: name for name, reason in reversed(reasons.items())}
    failures = (f"| {count} | `{examples[why]}` | {why} |" for why, count in Counter(reasons.values()).most_common())
    return TEMPLATE.format(
        oldest=OLDEST_OPSET,
        newest=onnx.defs.onnx_opset_version(),
        version=".".join(onnx.__version__.split(".")[:2]),
        total=total,
        results="\n".join(results),
        failures="\n".join(failures),
        operators="\n".join(_operators()),
    )
