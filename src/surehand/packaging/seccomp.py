"""Seeing the files that native code opens, such as torch.jit.load and ONNX Runtime.

Python's audit hooks miss those. A seccomp filter needs no privileges, and makes the kernel report
each open to the parent process, which notes the path and lets the call go ahead. That needs
Linux 5.7 on x86-64 or ARM64. Elsewhere the command runs unwatched.

Run as a script, this file installs the filter and then becomes the command.
"""

from __future__ import annotations

import ctypes
import fcntl
import os
import select
import socket
import struct
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# For each machine: its AUDIT_ARCH value, and the numbers of the seccomp and openat system calls.
_MACHINES = {"x86_64": (0xC000003E, 317, 257), "aarch64": (0xC00000B7, 277, 56)}
# These are from <linux/filter.h>, <linux/prctl.h> and <linux/seccomp.h>.
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_NOTIFY, _ALLOW = 0x7FC00000, 0x7FFF0000
_SET_NO_NEW_PRIVS, _SET_MODE_FILTER, _CONTINUE = 38, 1, 1
_NEW_LISTENER, _TSYNC_ESRCH = 8, 16
_RECEIVE, _SEND = 0xC0502100, 0xC0182101
_NOTIFICATION = struct.Struct("=QI20xi4xQi28x")  # The id, the thread and openat's arguments.
_AT_FDCWD, _PATH_MAX = -100, 4096


@contextmanager
def watching(
    command: list[str], opened: set[tuple[str, int]]
) -> Iterator[tuple[list[str], list[int]]]:
    """Yield a command to run instead, and the descriptors to pass to it.

    `opened` receives the path and the flags of each file that its Python processes open.
    """
    ours, theirs = socket.socketpair()
    threading.Thread(target=_listen, args=(ours, opened), daemon=True).start()
    with theirs:
        descriptor = theirs.fileno()
        yield [sys.executable, "-I", "-S", __file__, str(descriptor), *command], [descriptor]


def _listen(connection: socket.socket, opened: set[tuple[str, int]]) -> None:
    with connection:
        _, listeners, _, _ = socket.recv_fds(connection, 1, 1)
    if not listeners:
        return
    with os.fdopen(listeners[0], "rb", buffering=0) as listener:
        waiting = select.poll()
        waiting.register(listener, select.POLLIN)
        while waiting.poll()[0][1] != select.POLLHUP:
            with suppress(FileNotFoundError, InterruptedError):  # A signal ended the call.
                notification = bytearray(_NOTIFICATION.size)
                fcntl.ioctl(listener, _RECEIVE, notification)
                call, thread, folder, address, flags = _NOTIFICATION.unpack(notification)
                with suppress(OSError, OverflowError):
                    # Other programs, such as a compiler, have files of their own anywhere.
                    if Path(f"/proc/{thread}/exe").samefile("/proc/self/exe"):
                        opened.add((_path_given(thread, folder, address), flags))
                fcntl.ioctl(listener, _SEND, struct.pack("=QqiI", call, 0, 0, _CONTINUE))


def _path_given(thread: int, folder: int, address: int) -> str:
    process = Path("/proc", str(thread))
    with (process / "mem").open("rb", buffering=0) as memory:
        name = os.fsdecode(os.pread(memory.fileno(), _PATH_MAX, address).partition(b"\0")[0])
    if name.startswith("/"):
        return name
    return str((process / ("cwd" if folder == _AT_FDCWD else f"fd/{folder}")).readlink() / name)


def _install_filter() -> int:
    """Return the descriptor that receives the reports, or -1 if the kernel has none to give."""
    if sys.platform != "linux" or os.uname().machine not in _MACHINES:
        return -1
    architecture, seccomp, openat = _MACHINES[os.uname().machine]
    instructions = (
        (_LOAD, 0, 0, 4),
        (_JUMP_IF_EQUAL, 0, 3, architecture),
        (_LOAD, 0, 0, 0),
        (_JUMP_IF_EQUAL, 0, 1, openat),  # glibc opens every file with this call.
        (_RETURN, 0, 0, _NOTIFY),
        (_RETURN, 0, 0, _ALLOW),
    )
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *i) for i in instructions))
    program = struct.pack("HP", len(instructions), ctypes.addressof(code))
    libc = ctypes.CDLL(None)
    libc.prctl(*map(ctypes.c_ulong, (_SET_NO_NEW_PRIVS, 1, 0, 0, 0)))
    # The second flag does nothing here, but kernels that are too old for _CONTINUE refuse it.
    arguments = (seccomp, _SET_MODE_FILTER, _NEW_LISTENER | _TSYNC_ESRCH)
    return int(libc.syscall(*map(ctypes.c_long, arguments), program))


def _main() -> None:
    descriptor, *command = sys.argv[1:]
    with socket.socket(fileno=int(descriptor)) as parent:
        listener = _install_filter()
        if listener >= 0:
            parent.sendmsg(
                [b"."], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", listener))]
            )
    os.execv(command[0], command)


if __name__ == "__main__":
    _main()
