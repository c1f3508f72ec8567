"""The control channel. A message is a JSON header and some buffers of raw bytes; nothing in it is ever evaluated."""

import json
import os
import re
import socket
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from workbench.errors import InputError, WorkbenchError

RUNNING = "a process of workbench is running"  # each says so before it waits for the others
_FAULT = re.compile(r"rank (\d+) (failed|refused its input): (.*) \.$", re.MULTILINE)
_LONGEST_FAULT = 900  # bytes that a launcher passes on in one piece, unmixed with other ranks' output


class RankError(WorkbenchError):
    """A rank failed or was killed. The others have been stopped, and the next call starts them all again."""


def write_fault(rank: int, error: BaseException) -> None:
    """The first rank may be stuck in a collective, so a fault travels by the launcher's own output."""
    place = traceback.extract_tb(error.__traceback__)[-1]
    unexpected = f"{type(error).__name__}: {error} (in {os.path.basename(place.filename)}:{place.lineno})"
    message = " ".join((str(error) if isinstance(error, WorkbenchError) else unexpected).split())
    line = f"\nrank {rank} {'refused its input' if isinstance(error, InputError) else 'failed'}: {message}"
    os.write(sys.stderr.fileno(), line.encode(errors="replace")[:_LONGEST_FAULT] + b" .\n")


def read_fault(output: str) -> WorkbenchError | None:
    if (found := _FAULT.search(output)) is None:
        return None
    rank, how, message = found.groups()
    return RankError(f"rank {rank} failed: {message}") if how == "failed" else InputError(message)


class Note(NamedTuple):
    header: dict[str, Any]
    buffers: Sequence[np.ndarray] = ()


def write_note(note: Note, write: Callable[[Any], object]) -> None:
    parts = [np.frombuffer(json.dumps(note.header).encode(), np.uint8), *note.buffers]
    lengths = np.array([part.nbytes for part in parts], np.int64)
    for part in (np.array([len(parts)], np.int64), lengths, *parts):
        write(part)


def read_note(fill: Callable[[np.ndarray], object]) -> Note:
    def read(count: int, dtype: type) -> np.ndarray:
        array: np.ndarray = np.empty(count, dtype)
        fill(array)
        return array

    header, *buffers = (read(length, np.uint8) for length in read(read(1, np.int64)[0], np.int64))
    return Note(json.loads(header.tobytes()), buffers)


def fill_from(connection: socket.socket, array: np.ndarray) -> None:
    room = array.view(np.uint8).data
    while room.nbytes:
        if not (count := connection.recv_into(room)):
            raise ConnectionResetError("the other end has closed")
        room = room[count:]
