"""Operators on text. A tensor of strings is an array of `str` objects, which only the driver handles."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx

from workbench.frontends.onnx.control.opaque import interprets
from workbench.frontends.onnx.declared import dtype_of
from workbench.frontends.onnx.operators.checks import one_of
from workbench.ir import DType
from workbench.ir.types import is_float


def makes_strings(node: onnx.NodeProto) -> bool:
    """Whether this is an operator on numbers that gives strings here."""
    if node.op_type == "Cast":
        return any(each.name == "to" and each.i == onnx.TensorProto.STRING for each in node.attribute)
    return node.op_type == "Constant" and any(
        each.name.startswith("value_string") or each.t.data_type == onnx.TensorProto.STRING for each in node.attribute
    )


def _each(function: Callable[[Any], Any], x: np.ndarray, dtype: Any = object) -> np.ndarray:
    return np.array([function(element) for element in x.flat], dtype).reshape(x.shape)


def _texts(attribute: Sequence[bytes]) -> list[str]:
    return [each.decode() for each in attribute]


@interprets("Constant", always=False)
def constant(*, value: Any = None, value_string: str | None = None, value_strings: Sequence[bytes] = ()) -> np.ndarray:
    if value is not None:
        return value
    return np.array(_texts(value_strings) if value_string is None else value_string, object)


def _number_text(number: Any) -> str:
    if not is_float(number.dtype):
        return str(int(number))
    return "NaN" if np.isnan(number) else {np.inf: "INF", -np.inf: "-INF"}.get(float(number), f"{float(number):.8g}")


def _converted(x: np.ndarray, dtype: DType) -> np.ndarray:
    if dtype.kind == "O":
        return x if x.dtype == object else _each(_number_text, x)
    if is_float(dtype):
        return _each(float, x, np.float64).astype(dtype)
    return _each(lambda text: int(text) if re.fullmatch(r"\s*[+-]?\d+\s*", text) else int(float(text)), x).astype(dtype)


@interprets("Cast", always=False)
def cast(x: np.ndarray, *, to: int, **rounding: Any) -> np.ndarray:
    return _converted(x, dtype_of(to))


@interprets("CastLike", always=False)
def cast_like(x: np.ndarray, like: np.ndarray, **rounding: Any) -> np.ndarray:
    return _converted(x, like.dtype)


@interprets("StringConcat")
def string_concat(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.asarray(x + y, object)


@interprets("RegexFullMatch")
def regex_full_match(x: np.ndarray, *, pattern: str = "") -> np.ndarray:
    if re.search(r"\[:\^?[a-z]+:\]", pattern):  # Python would take its letters for a set
        raise ValueError(f"the pattern {pattern!r} has a POSIX class, which is not supported")
    try:
        compiled = re.compile(pattern, re.ASCII)  # as in RE2, whose \w and \d are ASCII
    except re.error as error:
        raise ValueError(f"the pattern {pattern!r} is not valid: {error}") from error
    return _each(lambda text: compiled.fullmatch(text) is not None, x, bool)


@interprets("StringSplit")
def string_split(x: np.ndarray, *, delimiter: str = "", maxsplit: int = -1) -> tuple[np.ndarray, np.ndarray]:
    pieces: list[list[str]] = [text.split(delimiter or None, maxsplit) if text else [] for text in x.flat]
    width = max(map(len, pieces), default=0)
    padded = np.array([row + [""] * (width - len(row)) for row in pieces], object).reshape(*x.shape, width)
    return padded, np.array([len(row) for row in pieces], np.int64).reshape(x.shape)


@interprets("StringNormalizer")
def string_normalizer(
    x: np.ndarray,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    stopwords: Sequence[bytes] = (),
    locale: str = "",
) -> np.ndarray:
    if x.shape[:-1] not in ((), (1,)):
        raise ValueError(f"it takes a shape of [C] or [1, C], not {list(x.shape)}")
    compared: Callable[[str], str] = str if is_case_sensitive else str.lower
    changes: dict[str, Callable[[str], str]] = {"LOWER": str.lower, "UPPER": str.upper, "NONE": str}
    one_of("case_change_action", case_change_action, changes)
    dropped = set(map(compared, _texts(stopwords)))
    kept = [changes[case_change_action](word) for word in x.flat if compared(word) not in dropped]
    return np.array(kept or [""], object).reshape(*x.shape[:-1], -1)


@interprets("TfIdfVectorizer")
def tf_idf(
    x: np.ndarray,
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[bytes] = (),
    weights: Sequence[float] = (),
) -> np.ndarray:
    one_of("mode", mode, ("TF", "IDF", "TFIDF"))
    pool: list[Any] = [*pool_int64s, *_texts(pool_strings)]
    spans = enumerate(zip(ngram_counts, [*ngram_counts[1:], len(pool)], strict=True), 1)
    grams = [tuple(pool[at : at + size]) for size, (start, stop) in spans for at in range(start, stop, size)]
    columns = dict(zip(grams, ngram_indexes, strict=True))
    counts = np.zeros((*x.shape[:-1], max(ngram_indexes) + 1), np.float32)
    for row, tally in zip(np.atleast_2d(x).tolist(), np.atleast_2d(counts), strict=True):
        for size in range(min_gram_length, min(max_gram_length, len(row)) + 1):
            for stride in range(1, 2 if size == 1 else min(max_skip_count + 2, len(row))):
                for gram in zip(*(row[k * stride :] for k in range(size)), strict=False):
                    if gram in columns:
                        tally[columns[gram]] += 1
    if mode == "TF":
        return counts
    scale = np.ones(counts.shape[-1], np.float32)
    scale[: len(weights)] = weights
    return (np.minimum(counts, 1) if mode == "IDF" else counts) * scale
