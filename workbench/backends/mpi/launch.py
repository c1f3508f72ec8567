"""Starting ranks that outlast a call, and ending them cleanly whatever happens.

The launcher runs under a keeper, in a process session of their own, so that an interrupt reaches only the caller. The
first rank holds the one connection to the caller, and passes notes on to the others. It aborts them all when that
connection closes.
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

from workbench.backends.cpu.toolchain import available_cores
from workbench.backends.mpi.channel import RUNNING, Note, RankError, fill_from, read_fault, read_note, write_note
from workbench.errors import CompileError, InputError, WorkbenchError

_KEEPER = str(Path(__file__).with_name("keeper.py"))
_LOOK_SECONDS = 0.05  # between looks at the launcher and its log, while waiting
_REPORT_SECONDS = 2  # for a launcher to say why a rank has gone
_FATAL = "Fatal error in"  # if a rank on another machine fails as MPICH starts, its launcher says this and then waits

# Values between segments are fresh arrays. By default glibc gives their pages back, and each call faults them in again.
_DEFAULTS = {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
    "OPENBLAS_NUM_THREADS": "1",
    "SLURM_KILL_BAD_EXIT": "1",  # or else srun leaves the others waiting for a rank that has died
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
    try:
        words = shlex.split(given) if isinstance(given, str) else given or ()
    except ValueError as error:
        raise InputError(f"the launcher {given!r} cannot be split into words: {error}") from None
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
    # The keeper goes first, so that it finds the ranks while they are still the launcher's.
    with connection:
        process.terminate()
        process.wait()
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)


class Job:
    """One launch of `count` ranks that run `python -m module SOCKET`. After any failure it is over.

    The ranks have `start_timeout` seconds to give the answers that are asked for `at_start`.
    """

    def __init__(self, module: str, count: int, launcher: tuple[str, ...], start_timeout: float) -> None:
        command = [*launch_command(launcher), "-n", str(count), sys.executable, "-P", "-m", module]
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lasts as long as the job)
        weakref.finalize(self, self._log.close)
        self._owner, self._count = os.getpid(), count
        self._start_timeout, self._started_by = start_timeout, monotonic() + start_timeout
        self._reported = 0  # how much of the log belongs to calls that succeeded
        # Only this user can enter the folder, and it is gone once the first rank has connected.
        with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
            listener.bind(address := os.path.join(folder, "ranks"))
            listener.listen(1)
            self.process = subprocess.Popen(
                [sys.executable, "-P", _KEEPER, str(self._owner), address, *command, address],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                env=rank_environment(count, local=not launcher),
                start_new_session=True,
            )
            self.end = weakref.finalize(self, _end, self.process, listener, self._owner)
            with self._guarded():
                self._await(listener, at_start=True)
                self._connection = listener.accept()[0]
            self.end.detach()
            self.end = weakref.finalize(self, _end, self.process, self._connection, self._owner)

    @property
    def running(self) -> bool:
        return self.end.alive and self._owner == os.getpid()  # a forked child starts ranks of its own

    def _output(self) -> str:
        size = os.fstat(self._log.fileno()).st_size
        return os.pread(self._log.fileno(), size - self._reported, self._reported).decode(errors="replace")

    def _has_failed(self) -> bool:
        return self.process.poll() is not None or _FATAL in (output := self._output()) or bool(read_fault(output))

    def _await(self, readable: socket.socket, *, at_start: bool) -> None:
        waiting = select.poll()
        waiting.register(readable, select.POLLIN)
        while not waiting.poll(_LOOK_SECONDS * 1000):
            if self._has_failed():
                raise ConnectionAbortedError
            if at_start and monotonic() > self._started_by:
                raise self._too_slow()

    def _said(self) -> str:
        lines = [line for line in self._output().splitlines() if line.strip("= ") and RUNNING not in line]
        return "\n".join([". The launcher said:", *lines[-12:]]) if lines else ""

    def _too_slow(self) -> RankError:
        if (running := self._output().count(RUNNING)) < self._count:
            cause = f"the launcher had started {running} of {self._count} processes"
        else:
            cause = "their processes were running, but MPI had not connected them"
        return RankError(
            f"the ranks did not start within {self._start_timeout:g} s: {cause}. To wait longer, as in a cluster's "
            f"queue, compile with on=Ranks(count, launcher, start_timeout=seconds){self._said()}"
        )

    def _failure(self) -> WorkbenchError:
        if not self._has_failed():
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(_REPORT_SECONDS)
        return read_fault(self._output()) or RankError(f"a rank was killed or could not start{self._said()}")

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        """After an error or an interrupt, other ranks may be stuck in a collective, so all have to go."""
        try:
            yield
        except BaseException as error:
            try:
                if isinstance(error, ConnectionError):
                    raise self._failure() from None
                raise
            finally:
                self.end()  # only now, as a launcher that is stopped buries the cause under complaints of its own

    def ask(self, notes: Iterator[Note], *, at_start: bool = False) -> list[Note]:
        """Deliver each note to the rank that it is `to`, the first rank's last. The answers come in rank order."""
        with self._guarded():
            count = 0
            for note in notes:
                write_note(note, self._connection.sendall)
                count += 1
            answers = []
            for _ in range(count):
                self._await(self._connection, at_start=at_start)
                answers.append(read_note(partial(fill_from, self._connection)))
            if not at_start:
                self._reported = os.fstat(self._log.fileno()).st_size
            return answers
