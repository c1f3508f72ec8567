"""Runs a launcher, and ends all that it started once the launcher or the caller has gone, or on SIGTERM.

    python -P keeper.py CALLER SOCKET LAUNCHER...

A caller that is killed cannot tidy up, and until the first rank has connected to it no rank can notice. This file is
run by its path, as the leader of a process session, because importing the package would delay every launch.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time

import psutil

_LOOK_SECONDS = 0.05
_GRACE_SECONDS = 2  # for a launcher to end its ranks on other machines


def _end_descendants() -> None:
    keeper = psutil.Process()
    family, launchers = keeper.children(recursive=True), keeper.children()
    for launcher in launchers:
        launcher.terminate()
    psutil.wait_procs(launchers, _GRACE_SECONDS)
    for member in family:  # some launchers give each rank a session of its own
        with contextlib.suppress(psutil.Error):
            member.kill()


def main(caller: str, address: str, *command: str) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])  # the mask is inherited from the calling thread
    try:
        launcher = subprocess.Popen(command)
        while launcher.poll() is None and os.getppid() == int(caller):
            time.sleep(_LOOK_SECONDS)
    except OSError as error:
        print(error, flush=True)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        _end_descendants()
        if os.getppid() != int(caller):
            with contextlib.suppress(FileNotFoundError):
                os.remove(address)
                os.rmdir(os.path.dirname(address))
        os.killpg(os.getpid(), signal.SIGKILL)  # also reaches those whose parent has died


if __name__ == "__main__":
    main(*sys.argv[1:])
