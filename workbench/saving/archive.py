"""A saved workspace: a zip archive of a header, the table of objects, and each weight's bytes."""

import io
import json
import math
import zipfile
from dataclasses import dataclass
from functools import partial
from typing import Any, BinaryIO

import numpy as np

from workbench.analysis.machine import Machine
from workbench.backends.calling import Signature
from workbench.errors import InputError, ModelError
from workbench.files import PathLike, as_path, replacing
from workbench.history import History
from workbench.ir import DType, verify
from workbench.ir.arrays import as_bytes
from workbench.saving.decoding import Decoder, Lost
from workbench.saving.encoding import Encoder
from workbench.transforms import Transform
from workbench.tuning.optimizing import Step

FORMAT = 1
_HEADER, _OBJECTS = "workbench.json", "objects.json"
_ZIP_START = b"PK\x03\x04"
_PIECE = 1 << 24
_LARGEST_TABLE = 1 << 30


@dataclass(frozen=True)
class Saved:
    """All of a workspace that lasts."""

    name: str
    history: History
    sizes: dict[str, int]
    machine: Machine
    signature: Signature | None
    inputs: dict[str, np.ndarray] | None


class _Refused(ModelError):
    """The file is whole, but not for this release to read."""


def _as_plain(saved: Saved) -> dict[str, Any]:
    history = saved.history
    versions = [
        {
            "graph": version.graph,
            "title": version.title,
            "parent": version.parent.number if version.parent else None,
            "transform": version.transform,
            "sizes": dict(version.sizes),
            "target": version.target,
        }
        for version in history
    ]
    return {
        "name": saved.name,
        "sizes": saved.sizes,
        "machine": saved.machine,
        "signature": saved.signature,
        "inputs": saved.inputs,
        "versions": versions,
        "names": {name: version.number for name, version in history.names.items()},
        "redo": {parent.number: child.number for parent, child in history.last_child.items()},
        "current": history.current.number,
    }


def _from_plain(plain: dict[str, Any]) -> Saved:
    first, *later = plain["versions"]
    history = History(first["graph"])
    for each in later:
        if not isinstance(each["transform"], Transform):
            raise TypeError("a version has no step")
        history.current = history[each["parent"]]
        history.add(Step(each["graph"], each["transform"], str(each["title"]), each["target"]), each["sizes"])
    for version in history:
        verify(version.graph)
    for name, number in plain["names"].items():
        history.name(name, history[number])
    history.last_child = {history[parent]: history[child] for parent, child in plain["redo"].items()}
    history.current = history[plain["current"]]
    if not isinstance(plain["machine"], Machine):
        raise TypeError("it names no machine")
    name, sizes = str(plain["name"]), {str(size): int(value) for size, value in plain["sizes"].items()}
    return Saved(name, history, sizes, plain["machine"], plain["signature"], plain["inputs"])


def _member(name: str, compression: int = zipfile.ZIP_STORED) -> zipfile.ZipInfo:
    """With no date, so that equal work gives equal files."""
    member = zipfile.ZipInfo(name)
    member.compress_type = compression
    return member


def _encoded(value: object, name: str) -> Encoder:
    encoder = Encoder()
    encoder.add(value)
    # Decoding takes little time beside the weights, and means that no file is written which would not open.
    try:
        Decoder(lambda number, dtype, shape: encoder.arrays[number].view()).decode(encoder.entries)
    except Lost as lost:
        raise InputError(f"{name} cannot be saved: it needs {lost}, which is not plain data") from None
    return encoder


def _write_archive(file: BinaryIO, encoder: Encoder) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(_member(_HEADER), json.dumps({"format": FORMAT}))
        archive.writestr(_member(_OBJECTS, zipfile.ZIP_DEFLATED), json.dumps(encoder.entries, separators=(",", ":")))
        for number, array in enumerate(encoder.arrays):
            (member := _member(f"arrays/{number}")).file_size = array.nbytes
            with archive.open(member, "w") as stream:
                stream.write(as_bytes(array).data)


def write(path: PathLike, saved: Saved) -> None:
    encoder = _encoded(_as_plain(saved), saved.name)
    with replacing(path) as file:
        _write_archive(file, encoder)


def dumps(value: object) -> bytes:
    """Any plain data, such as a graph with its weights, for another process.

    >>> loads(dumps({"sizes": (1, 2.5)}))
    {'sizes': (1, 2.5)}
    """
    _write_archive(file := io.BytesIO(), _encoded(value, "this"))
    return file.getvalue()


def _read_array(archive: zipfile.ZipFile, number: int, dtype: DType, shape: tuple[int, ...]) -> np.ndarray:
    """Into memory of our own, so that a file which changes later changes no result."""
    member = archive.getinfo(f"arrays/{number}")
    if dtype.hasobject or not member.compress_size == member.file_size == math.prod(shape) * dtype.itemsize:
        raise ValueError(f"{member.filename} does not hold {dtype}{list(shape)}")
    array = np.empty(shape, dtype)
    memory, filled = as_bytes(array).data, 0
    with archive.open(member) as stream:
        while piece := stream.read(_PIECE):
            memory[filled : filled + len(piece)] = piece
            filled += len(piece)
    if filled != array.nbytes:
        raise ValueError(f"{member.filename} ends early")
    return array


def _read_json(archive: zipfile.ZipFile, name: str) -> Any:
    if archive.getinfo(name).file_size > _LARGEST_TABLE:
        raise ValueError(f"{name} is larger than 1 GiB")
    return json.loads(archive.read(name))


def _read_archive(archive: zipfile.ZipFile) -> Any:
    if _HEADER not in archive.namelist():
        raise _Refused("is a zip archive, but not a saved workspace")
    if (found := _read_json(archive, _HEADER)["format"]) > FORMAT:
        raise _Refused(f"has format {found}, and this release reads formats up to {FORMAT}; upgrade workbench")
    try:
        return Decoder(partial(_read_array, archive)).decode(_read_json(archive, _OBJECTS))
    except Lost as lost:
        raise _Refused(f"needs {lost}, which this release does not know; upgrade workbench") from None


def loads(data: bytes) -> Any:
    """The inverse of `dumps`."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return _read_archive(archive)


def read(path: PathLike) -> Saved:
    source = as_path(path)
    try:
        file = source.open("rb")
    except OSError as error:
        raise ModelError(f"cannot read {source}: {error.strerror}") from error
    with file:
        if (start := file.read(len(_ZIP_START))) != _ZIP_START:
            what = "is cut short" if _ZIP_START.startswith(start) else "is not a saved workspace; `load` reads ONNX"
            raise ModelError(f"{source} {what if start else 'is empty'}")
        try:
            with zipfile.ZipFile(file) as archive:
                return _from_plain(_read_archive(archive))
        except _Refused as error:
            raise ModelError(f"{source} {error}") from None
        except MemoryError as error:
            raise ModelError(f"{source} needs more memory than there is, or is damaged") from error
        # A damaged table can fail in any constructor, in any way.
        except Exception as error:
            raise ModelError(f"{source} is damaged or cut short: {error}") from error
