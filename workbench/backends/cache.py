"""The cache on disk. Files appear by atomic rename and are checked as they are read, so it needs no lock."""

import hashlib
import os
import tempfile
from pathlib import Path

import platformdirs

from workbench.errors import CompileError


def folder() -> Path:
    return (
        Path(os.environ.get("WORKBENCH_CACHE") or platformdirs.user_cache_path("dataflow-workbench"))
        .expanduser()
        .absolute()
    )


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


def publish(keys: list[str], content: bytes, suffix: str) -> Path:
    """Store one file, and an entry for each key that points at it."""
    name = digest(content) + suffix
    try:
        for part in ("files", "entries"):
            (folder() / part).mkdir(parents=True, exist_ok=True)
        write_atomically(folder() / "files" / name, content)
        for key in keys:
            write_atomically(folder() / "entries" / key, name.encode())
    except OSError as error:
        raise CompileError(
            f"cannot write to the cache in {folder()}: {error.strerror}. Set WORKBENCH_CACHE to another folder."
        ) from error
    return folder() / "files" / name


def find(key: str) -> Path | None:
    """The file stored for a key, unless it is missing or damaged."""
    try:
        path = folder() / "files" / Path((folder() / "entries" / key).read_text()).name
        return path if digest(path.read_bytes()) == path.stem else None
    except (OSError, ValueError):
        return None
