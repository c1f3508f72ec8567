"""A user's paths, and replacing a file so that a reader, or a crash, finds either the old one or the new one."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from workbench.errors import InputError

type PathLike = str | os.PathLike[str]


def as_path(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in os.fspath(path):
        raise InputError(f"expected the path of a file, not {path!r}")
    return Path(os.path.expanduser(path))


@contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """A new file, which takes the place of `path` by rename once the block has ended without an error."""
    target = as_path(path)
    if target.exists() and not target.is_file():
        raise InputError(f"cannot write {target}: it is not a regular file")
    try:
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".writing-") as scratch:
            with (unfinished := Path(scratch) / target.name).open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, unfinished)
            unfinished.replace(target)
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror or error}") from error
