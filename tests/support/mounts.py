"""Processes with file systems of their own, as in a container."""

import os
import subprocess
from contextlib import contextmanager

import pytest

from support.servers import SUREHAND

_UNSHARED = ("unshare", "--map-root-user", "--mount", "sh", "-ec")


def _unshared(script, *arguments):
    if not os.environ.get("CI") and subprocess.run(["env", *_UNSHARED, ":"]).returncode:
        pytest.skip("needs a mount namespace")
    return [*_UNSHARED, script, "sh", *map(str, arguments)]


def with_small_disk(folder, megabytes):
    """The surehand command, with a disk of that size at `folder` as its TMPDIR."""
    script = f'mount -t tmpfs -o size={megabytes}m small "$1"; export TMPDIR="$1"; shift; exec "$@"'
    return _unshared(script, folder, *SUREHAND)


def with_read_only(folder):
    """The surehand command, with that folder mounted read-only."""
    return _unshared('mount --bind -o ro "$1" "$1"; shift; exec "$@"', folder, *SUREHAND)


@contextmanager
def modelcar(files, link):
    """KServe's sidecar for oci://: only its own root has /models, which it links through /proc."""
    script = """
        mount -t tmpfs image "$1"; cd "$1"; cp -R "$2" models; mkdir old
        ln -s /proc/$$/root/models "$3.new"
        PATH=$PATH:/sbin pivot_root . old; echo; read _
    """
    root = link.with_name("sidecar")
    root.mkdir()
    command = _unshared(script, root, files, link)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as sidecar:
        assert sidecar.stdout.readline(), "the sidecar did not start"
        link.with_suffix(".new").rename(link)
        yield
