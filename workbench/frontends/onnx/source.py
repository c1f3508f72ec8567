"""Finding and reading a model and its weights: a path, `hf://org/repo/file`, bytes or a `ModelProto`."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from workbench.errors import ModelError
from workbench.files import as_path
from workbench.frontends.onnx.structure import Functions, all_nodes, function_key, functions_of, subgraphs_of
from workbench.ir import Stored

type Source = str | os.PathLike[str] | bytes | onnx.ModelProto

MOST_SPARSE_BYTES = 1 << 32

_NOT_MODELS = {
    b"version https://git-lfs": "a Git LFS pointer; fetch the real file with `git lfs pull`",
    b"<": "a web page; download the raw file instead",
    b"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint; export it to ONNX first",
}


def hub_file(repository: str, name: str) -> Path:
    """A file of a Hugging Face repository (`org/repo`, or `org/repo@revision`), downloaded once."""
    import huggingface_hub as hub

    repo_id, _, tag = repository.partition("@")
    revision = tag or None
    try:
        if not isinstance(hub.try_to_load_from_cache(repo_id, name, revision=revision), str):
            # Asked once, this fails at once. A download would retry for most of a minute.
            hub.get_hf_file_metadata(hub.hf_hub_url(repo_id, name, revision=revision))
        return Path(hub.hf_hub_download(repo_id, name, revision=revision))
    except Exception as error:  # its HTTP clients and its transfer library share no other base class
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ModelError(
            f"cannot fetch {name} from {repository} on the Hugging Face hub: {cause}\n"
            "Check the name and the network. With no network, try the built-in workbench.example('encoder')."
        ) from error


@dataclass(frozen=True)
class Model:
    """A parsed model, and how to find the side files that it names."""

    proto: onnx.ModelProto
    name: str
    locate: Callable[[PurePosixPath], Path] | None = None

    @cached_property
    def functions(self) -> Functions:
        return functions_of(self.proto)

    def weights(self, graph: onnx.GraphProto) -> dict[str, Stored]:
        dense = {tensor.name: self.array(tensor) for tensor in graph.initializer}
        dense |= {sparse.values.name: self._densified(sparse) for sparse in graph.sparse_initializer}
        return {name: Stored(array) for name, array in dense.items()}

    def attributes(self, node: onnx.NodeProto) -> dict[str, Any]:
        """Tensors as arrays, and a single string as text. A sparse constant's value is given as a dense one."""
        found: dict[str, Any] = {}
        for attribute in node.attribute:
            value = helper.get_attribute_value(attribute)
            if isinstance(value, onnx.SparseTensorProto):
                found[attribute.name.removeprefix("sparse_")] = self._densified(value)
            elif isinstance(value, onnx.TensorProto):
                found[attribute.name] = self.array(value)
            else:
                found[attribute.name] = value.decode(errors="replace") if isinstance(value, bytes) else value
        return found

    def excerpt(
        self,
        nodes: Iterable[onnx.NodeProto],
        opsets: Mapping[str, int],
        inputs: Mapping[str, onnx.TypeProto],
        outputs: Mapping[str, onnx.TypeProto],
    ) -> bytes:
        """A serialised model of these nodes and the functions that they call, which needs no side files."""
        part = onnx.ModelProto(ir_version=self.proto.ir_version)
        part.opset_import.extend(helper.make_opsetid(domain, version) for domain, version in opsets.items())
        part.graph.node.extend(nodes)
        part.graph.input.extend(onnx.ValueInfoProto(name=name, type=found) for name, found in inputs.items())
        part.graph.output.extend(onnx.ValueInfoProto(name=name, type=found) for name, found in outputs.items())
        uncalled, pending = dict(self.functions), list(all_nodes(part.graph.node))
        while pending:
            node = pending.pop()
            del node.metadata_props[:]  # PyTorch keeps a stack trace there, far larger than the node
            if function := uncalled.pop(function_key(node), None):
                part.functions.append(function)
                pending += all_nodes(part.functions[-1].node)
            tensors = [each.t for each in node.attribute if each.HasField("t")]
            for tensor in tensors + [each for graph in subgraphs_of(node) for each in graph.initializer]:
                if tensor.data_location == onnx.TensorProto.EXTERNAL:
                    tensor.CopyFrom(numpy_helper.from_array(self.array(tensor), tensor.name))
        return part.SerializeToString()

    def _densified(self, sparse: onnx.SparseTensorProto) -> np.ndarray:
        values, indices, shape = self.array(sparse.values), self.array(sparse.indices), tuple(sparse.dims)
        if math.prod(shape) * values.itemsize > MOST_SPARSE_BYTES:
            raise ModelError(f"the sparse tensor {sparse.values.name!r} takes more than 4 GiB when it is dense")
        try:
            dense = np.full(shape, "", object) if values.dtype == object else np.zeros(shape, values.dtype)
            dense[np.unravel_index(indices, shape) if indices.ndim == 1 else tuple(indices.T)] = values
        except (ValueError, IndexError, TypeError) as error:
            raise ModelError(f"the sparse tensor {sparse.values.name!r} is damaged: {error}") from error
        return dense

    def array(self, tensor: onnx.TensorProto) -> np.ndarray:
        """A tensor's elements, in memory of our own, so that a file which changes later changes no result."""
        try:
            if tensor.data_location != onnx.TensorProto.EXTERNAL:
                return numpy_helper.to_array(tensor)
            dtype = np.dtype(helper.tensor_dtype_to_np_dtype(tensor.data_type))
            data = self._external_bytes(tensor, dtype.itemsize)
            if dtype.kind in "fiub":
                return data.view(dtype).reshape(tuple(tensor.dims))
            # Narrow types may be packed several to a byte, which onnx knows how to undo.
            return numpy_helper.to_array(
                onnx.TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=data.tobytes())
            )
        except (ValueError, TypeError, KeyError) as error:
            raise ModelError(f"the tensor {tensor.name!r} is damaged: {error}") from error

    def _external_bytes(self, tensor: onnx.TensorProto, itemsize: int) -> np.ndarray:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = PurePosixPath(entries.get("location", "").replace("\\", "/"))
        stored = f"the tensor {tensor.name!r} is stored in {str(location)!r}"
        if self.locate is None:
            raise ModelError(f"{stored}; load the model by its path, so that this file can be found")
        if location.is_absolute() or ".." in location.parts:
            raise ModelError(f"{stored}, which is outside the model's folder")
        path = self.locate(location)
        if not path.is_file():
            raise ModelError(f"{stored}, which is missing: there is no file {path}")
        offset = int(entries.get("offset", 0))
        length = int(entries.get("length", math.prod(tensor.dims) * itemsize))
        if min(offset, length) < 0 or offset + length > path.stat().st_size:
            raise ModelError(
                f"{stored} at bytes {offset} to {offset + length}, but that file has {path.stat().st_size}"
            )
        return np.fromfile(path, np.uint8, length, offset=offset)


def _parse(data: bytes, name: str) -> onnx.ModelProto:
    if not data:
        raise ModelError(f"{name} is empty")
    for start, what in _NOT_MODELS.items():
        if data[:200].removeprefix(b"\xef\xbb\xbf").lstrip().startswith(start):
            raise ModelError(f"{name} is not an ONNX model but {what}")
    try:
        return onnx.ModelProto.FromString(data)
    except DecodeError as error:
        raise ModelError(f"{name} is not an ONNX model, or is cut short ({len(data)} bytes)") from error


def _read_file(path: Path, locate: Callable[[PurePosixPath], Path]) -> Model:
    try:
        return Model(_parse(path.read_bytes(), path.name), path.name, locate)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error


def _beside(model: Path, location: PurePosixPath) -> Path:
    path = model.parent / location
    # A link may not lead out of the folder, unless the model is itself a link to the same place, as in a hub's cache.
    if not any(path.resolve().is_relative_to(folder) for folder in (model.parent.resolve(), model.resolve().parent)):
        raise ModelError(f"the external data {str(location)!r} is a link to outside the model's folder")
    return path


def read_model(source: Source) -> Model:
    if isinstance(source, onnx.ModelProto):
        return Model(source, source.graph.name or "model")
    if isinstance(source, bytes | bytearray | memoryview):
        return Model(_parse(bytes(source), "the model"), "model")
    if not isinstance(source, str | os.PathLike):
        raise ModelError(f"expected a path, an hf:// address, bytes or a ModelProto, not {type(source).__name__}")
    if isinstance(source, str) and source.startswith("hf://"):
        parts = source.removeprefix("hf://").split("/", 2)
        if len(parts) < 3 or not all(parts):
            raise ModelError(f"{source!r} should have the form hf://org/repo/path.onnx")
        repository, file = "/".join(parts[:2]), PurePosixPath(parts[2])
        model = _read_file(hub_file(repository, str(file)), lambda side: hub_file(repository, str(file.parent / side)))
        return Model(model.proto, parts[1], model.locate)
    path = as_path(source)
    return _read_file(path, lambda side: _beside(path, side))
