"""Process control: safe forks, children that end with their parent, and worker numbering."""

from __future__ import annotations

import ctypes
import fcntl
import functools
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Container, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_PARENT_POLL_SECONDS = 0.2
# prctl is looked up at import, because the dynamic linker may be locked during a fork.
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None
_forking_thread = threading.local()


@functools.cache
def make_forks_safe() -> None:
    """Make forks safe in a process whose model's libraries may start a pool inside `predict`."""
    os.register_at_fork(before=_note_parent, after_in_child=_reset_child)


def _note_parent() -> None:
    _forking_thread.pid = os.getpid()
    _forking_thread.is_main = threading.current_thread() is threading.main_thread()


def _reset_child() -> None:
    # OpenMP's threads do not survive a fork, and torch would wait for them for ever.
    set_threads = getattr(sys.modules.get("torch"), "set_num_threads", None)
    if set_threads:
        set_threads(1)
    # A pool stops its children with SIGTERM, which a server's inherited handler would swallow.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.set_wakeup_fd(-1)
    end_with_parent(_forking_thread.pid, _forking_thread.is_main)


def exit_if_forked(pid: int, error: BaseException | None = None) -> None:
    """End a child that the handler forked, which would otherwise go on as a second worker."""
    if os.getpid() == pid:
        return
    code = 0
    try:
        if isinstance(error, SystemExit):
            code = error.code if isinstance(error.code, int) else int(error.code is not None)
        elif error:
            code = 1
            traceback.print_exception(type(error), error, error.__traceback__)
        sys.stdout.flush()
    finally:
        os._exit(code)  # A normal exit would run the parent's clean-ups.


def end_with_parent(parent: int, from_main_thread: bool = True) -> None:
    # Linux sends the signal when the thread that forked ends, so this suits only the main thread.
    if _prctl and from_main_thread:
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        _end_if_orphaned(parent)
    else:
        threading.Thread(target=_watch, args=(parent,), name="parent-watch", daemon=True).start()


def _watch(parent: int) -> None:
    while True:
        _end_if_orphaned(parent)
        time.sleep(_PARENT_POLL_SECONDS)


def _end_if_orphaned(parent: int) -> None:
    if os.getppid() != parent:
        os._exit(1)


def kill_on_stdin_close(command: Sequence[str]) -> list[str]:
    """Wrap a command so that its whole process group is killed when its standard input closes.

    Start it in a new session, with a pipe from the parent as its standard input. The kernel closes
    that pipe however the parent ends, even by SIGKILL.
    """
    return ["/bin/sh", str(Path(__file__).with_name("kill_on_stdin_close.sh")), *command]


def kill_own_group_on_close(pipe: int) -> None:
    """Move this process to a new group, which is killed when the pipe's other end closes."""
    os.setsid()
    subprocess.run(kill_on_stdin_close(["/bin/sh", "-c", ":"]), stdin=pipe, check=True)


def kill_group(leader: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def reap_group(leader: int) -> bool:
    """Reap the group's dead processes, and return whether none is left.

    A container often has no init process to reap them.
    """
    try:
        while os.waitpid(-leader, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return True
    return False


def reap_orphans(own_children: Container[int]) -> None:
    """Reap the dead processes that `adopt_orphans` adopted, but not `own_children`."""
    with suppress(ChildProcessError):
        while _prctl and (dead := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)):
            if dead.si_pid in own_children:
                return
            os.waitpid(dead.si_pid, 0)


def adopt_orphans() -> None:
    """Adopt every descendant whose parent dies, so that this process can wait for it."""
    if _prctl:
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def try_lock_byte(file: IO[bytes], offset: int, kind: int = fcntl.LOCK_EX) -> bool:
    """Lock one byte of a file until this process ends. False if another process holds it.

    Workers number themselves by the first free byte, so a replacement takes over its
    predecessor's number, and with it the same GPU.
    """
    try:
        fcntl.lockf(file, kind | fcntl.LOCK_NB, 1, offset)
    except (BlockingIOError, PermissionError):
        return False
    return True
