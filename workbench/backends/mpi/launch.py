"""Starting ranks that outlast a call, and ending them cleanly whatever happens.

The launcher runs in a process session of its own, so that an interrupt reaches only the caller. The first rank holds
the one connection to the caller, and passes notes on to the others. It aborts them all when that connection closes.
"""

import contextlib
import importlib.util
import os
import select
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from time import monotonic

import psutil

from workbench.backends.cpu.toolchain import available_cores
from workbench.backends.mpi.channel import Note, RankError, fill_from, read_fault, read_note, write_note
from workbench.errors import CompileError, InputError, WorkbenchError

_LOOK_SECONDS = 0.05  # between looks at the launcher and its log, while waiting
_LOCAL_START_SECONDS = 120
_GRACE_SECONDS = 2

# Values between segments are fresh arrays. By default glibc gives their pages back, and each call faults them in again.
_DEFAULTS = {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
    "OPENBLAS_NUM_THREADS": "1",
}

# Ranks on one machine talk through shared memory. By default, their transports would listen on every interface.
_ONE_MACHINE = {
    "UCX_TLS": "self,sm",
    "UCX_NET_DEVICES": "lo",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "lo",
    "OMPI_MCA_btl": "self,sm",
    "OMPI_MCA_oob_tcp_if_include": "lo",
}


def as_launcher(given: str | Sequence[str] | None) -> tuple[str, ...]:
    words = shlex.split(given) if isinstance(given, str) else given or ()
    if not isinstance(words, Sequence) or not all(isinstance(word, str | int | os.PathLike) for word in words):
        raise InputError(f"a launcher is a command and its arguments, such as 'mpiexec -f hosts', not {given!r}")
    return tuple(map(str, words))


def require_mpi() -> None:
    if importlib.util.find_spec("mpi4py") is None:
        raise CompileError(
            "running on ranks needs MPI: install the 'mpi' extra, with pip install '.[mpi]' in the checkout"
        )


def launch_command(launcher: tuple[str, ...]) -> list[str]:
    require_mpi()
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    # MPICH's forking launcher opens no port, which its usual one does on every interface.
    for name in launcher[:1] or ("mpiexec.gforker", "mpiexec"):
        if found := shutil.which(name, path=path):
            return [found, *launcher[1:]]
    raise CompileError(f"cannot find the launcher {name!r}")


def rank_environment(count: int, *, local: bool) -> dict[str, str]:
    home = str(Path(__file__).parents[3])
    environment = {**_DEFAULTS, **os.environ, **(_ONE_MACHINE if local else {})}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [home, os.environ.get("PYTHONPATH")]))
    if local and count > available_cores():
        environment.setdefault("MPIR_CVAR_ENABLE_HEAVY_YIELD", "1")
    return environment


def _end(process: subprocess.Popen[bytes], connection: socket.socket, owner: int) -> None:
    if os.getpid() != owner:
        return
    family: list[psutil.Process] = []
    with contextlib.suppress(psutil.Error):
        family = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()
    for stop in (lambda: None, process.terminate, process.kill):
        stop()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_SECONDS)
            break
    for member in family:
        with contextlib.suppress(psutil.Error):
            member.kill()


class Job:
    """One launch of `count` ranks that run `python -m module SOCKET`. After any failure it is over."""

    def __init__(self, module: str, count: int, launcher: tuple[str, ...]) -> None:
        command = [*launch_command(launcher), "-n", str(count), sys.executable, "-P", "-m", module]
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lasts as long as the job)
        weakref.finalize(self, self._log.close)
        self._owner = os.getpid()
        self._reported = 0  # how much of the log belongs to calls that succeeded
        # Only this user can enter the folder, and it is gone once the first rank has connected.
        with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
            listener.bind(address := os.path.join(folder, "ranks"))
            listener.listen(1)
            self.process = subprocess.Popen(
                [*command, address],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                env=rank_environment(count, local=not launcher),
                start_new_session=True,
            )
            self.end = weakref.finalize(self, _end, self.process, listener, self._owner)
            with self._guarded():
                # A cluster's launcher may rightly wait in a queue.
                self._await(listener, None if launcher else monotonic() + _LOCAL_START_SECONDS)
                self._connection = listener.accept()[0]
            self.end.detach()
            self.end = weakref.finalize(self, _end, self.process, self._connection, self._owner)

    @property
    def running(self) -> bool:
        return self.end.alive and self._owner == os.getpid()  # a forked child starts ranks of its own

    def _output(self) -> str:
        size = os.fstat(self._log.fileno()).st_size
        return os.pread(self._log.fileno(), size - self._reported, self._reported).decode(errors="replace")

    def _await(self, readable: socket.socket, deadline: float | None = None) -> None:
        waiting = select.poll()
        waiting.register(readable, select.POLLIN)
        while not waiting.poll(_LOOK_SECONDS * 1000):
            if self.process.poll() is not None or read_fault(self._output()) or (deadline and monotonic() > deadline):
                raise ConnectionAbortedError

    def _failure(self) -> WorkbenchError:
        if fault := read_fault(self._output()):
            return fault
        said = "\n".join(line for line in self._output().splitlines()[-12:] if line.strip("= "))
        return RankError("a rank was killed or could not start" + (said and f". The launcher said:\n{said}"))

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        """After an error or an interrupt, other ranks may be stuck in a collective, so all have to go."""
        try:
            yield
        except BaseException as error:
            self.end()
            if isinstance(error, ConnectionError):
                raise self._failure() from None
            raise

    def ask(self, notes: Iterator[Note]) -> list[Note]:
        """Deliver each note to the rank that it is `to`, the first rank's last. The answers come in rank order."""
        with self._guarded():
            count = 0
            for note in notes:
                write_note(note, self._connection.sendall)
                count += 1
            answers = []
            for _ in range(count):
                self._await(self._connection)
                answers.append(read_note(partial(fill_from, self._connection)))
            self._reported = os.fstat(self._log.fileno()).st_size
            return answers
