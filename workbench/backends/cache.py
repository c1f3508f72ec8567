"""The cache on disk. Files appear by atomic rename and are checked as they are read, so it needs no lock."""

import hashlib
import os
import tempfile
import warnings
from functools import cache
from pathlib import Path

import platformdirs

from workbench.errors import CompileError
from workbench.files import as_path


def folder() -> Path:
    return as_path(os.environ.get("WORKBENCH_CACHE") or platformdirs.user_cache_path("dataflow-workbench")).absolute()


def digest(*parts: str | bytes) -> str:
    hashed = hashlib.sha256()
    for part in parts:
        data = part.encode() if isinstance(part, str) else part
        hashed.update(len(data).to_bytes(8, "little") + data)
    return hashed.hexdigest()[:32]


def write_atomically(path: Path, data: bytes) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".writing-") as scratch:
        (unfinished := Path(scratch) / path.name).write_bytes(data)
        unfinished.replace(path)


@cache
def _spare_folder() -> tempfile.TemporaryDirectory[str]:
    """Stands in for a cache that is full or read-only, until the process ends."""
    return tempfile.TemporaryDirectory(prefix="workbench-cache-", ignore_cleanup_errors=True)


def _store(root: Path, keys: list[str], content: bytes, suffix: str) -> Path:
    name = digest(content) + suffix
    for part in ("files", "entries"):
        (root / part).mkdir(parents=True, exist_ok=True)
    write_atomically(root / "files" / name, content)
    for key in keys:
        write_atomically(root / "entries" / key, name.encode())
    return root / "files" / name


def publish(keys: list[str], content: bytes, suffix: str) -> Path:
    """Store one file, and an entry for each key that points at it."""
    try:
        return _store(folder(), keys, content, suffix)
    except OSError as error:
        problem = f"cannot write to the cache in {folder()}: {error.strerror}. Set WORKBENCH_CACHE to another folder."
    try:
        path = _store(Path(_spare_folder().name), keys, content, suffix)
    except OSError as error:
        raise CompileError(f"{problem} The temporary folder will not do either: {error.strerror}.") from error
    warnings.warn(f"{problem} Until then, compiled code lasts only as long as this process.", stacklevel=1)
    return path


def _stored(root: Path, key: str) -> Path | None:
    try:
        path = root / "files" / Path((root / "entries" / key).read_text()).name
        return path if digest(path.read_bytes()) == path.stem else None
    except (OSError, ValueError):
        return None


def find(key: str) -> Path | None:
    """The file stored for a key, unless it is missing or damaged."""
    if (path := _stored(folder(), key)) is None and _spare_folder.cache_info().currsize:
        return _stored(Path(_spare_folder().name), key)
    return path
