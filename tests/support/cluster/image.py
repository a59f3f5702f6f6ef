"""A Dockerfile's own steps, run without Docker in a folder that stands for the image's root."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from string import Template

from support.servers import REPO, running
from surehand.cli.ports import free_ports

_MOVED = re.compile(r"(?<![\w/])/(?:opt/surehand|src|tmp|mnt/models|var/lib/apt)\b")
# Root runs containers as a user id with no name and no home. Other users are unprivileged.
_AS_STRANGER = (
    ["setpriv", "--reuid=54321", "--regid=54321", "--clear-groups", "--no-new-privs"]
    if os.geteuid() == 0
    else []
)
# apt-get believes that nothing is installed, and only downloads. The packages are then unpacked.
_APT_CONFIG = """
Dir::State "{root}/var/lib/apt";
Dir::State::status "/dev/null";
Dir::Cache "{root}/debs";
Dir::Cache::archives "{root}/debs";
APT::Get::Download-Only "true";
Debug::NoLocking "true";
"""


def instructions(dockerfile):
    lines = dockerfile.read_text().replace("\\\n", "").splitlines()
    return [tuple(line.split(" ", 1)) for line in lines if line and not line.startswith("#")]


class Image:
    def __init__(self, root, steps, **arguments):
        self.root, self.workdir, self.command = root, root, []
        self.arguments = arguments
        self.environment = {"PATH": f"{root}/bin:/usr/bin:/bin"}
        for folder in ("bin", "tmp", "mnt", "var/lib/apt/lists/partial", "debs/partial"):
            (root / folder).mkdir(parents=True)
        (root / "apt.conf").write_text(_APT_CONFIG.format(root=root))
        for keyword, rest in steps:
            self._apply(keyword, self._moved(rest))
        subprocess.run(["chmod", "-R", "a-w", root], check=True)
        (root / "tmp").chmod(0o1777)

    def _moved(self, text):
        return _MOVED.sub(lambda match: f"{self.root}{match[0]}", text)

    def _apply(self, keyword, rest):
        if keyword == "FROM":
            (self.root / "bin/python").symlink_to(_python_for_strangers())
        elif keyword == "ARG":
            self.arguments.setdefault(*rest.split("=", 1))
        elif keyword == "ENV":
            pairs = Template(rest).substitute(self.environment).split()
            self.environment.update(pair.split("=", 1) for pair in pairs)
        elif keyword == "WORKDIR":
            self.workdir = Path(rest)
            self.workdir.mkdir(exist_ok=True)
        elif keyword == "COPY":
            *sources, target = rest.split()
            for source in sources:
                copy = shutil.copytree if (REPO / source).is_dir() else shutil.copy
                copy(REPO / source, self.workdir / target)
        elif keyword == "RUN":
            # This machine's settings for pip stay.
            environment = {**os.environ, **self.arguments, **self.environment}
            environment["APT_CONFIG"] = str(self.root / "apt.conf")
            subprocess.run(rest, shell=True, check=True, cwd=self.workdir, env=environment)
            for package in self.root.glob("debs/*.deb"):
                subprocess.run(["dpkg", "--extract", package, self.root / "debian"], check=True)
                package.unlink()
        elif keyword in ("ENTRYPOINT", "CMD"):
            self.command += json.loads(rest)
        else:
            assert keyword in ("USER", "EXPOSE", "LABEL"), f"{keyword} is not imitated"

    def mount(self, folder):
        """Make a copy of `folder` the read-only /mnt/models."""
        target = self.root / "mnt/models"
        subprocess.run(["chmod", "-R", "u+w", target.parent], check=True)
        shutil.rmtree(target, ignore_errors=True)
        shutil.copytree(folder, target)
        subprocess.run(["chmod", "-R", "a=rX", target.parent], check=True)

    def _inside(self, command, variables):
        environment = {**self.environment, "TMPDIR": self.root / "tmp", **variables}
        pairs = (f"{name}={value}" for name, value in environment.items())
        return [*_AS_STRANGER, "env", "-i", *pairs, *command]

    def execute(self, *command):
        inside = self._inside(command, {})
        return subprocess.run(inside, cwd=self.workdir, capture_output=True, text=True)

    @contextmanager
    def start(self, command, variables):
        """A container, moved to loopback and free ports."""
        http, grpc = free_ports(2)
        moves = {
            "/mnt/models": self._moved("/mnt/models"),
            "--host=0.0.0.0": "--host=127.0.0.1",
            "--port=8080": f"--port={http}",
            "--grpc-port=8081": f"--grpc-port={grpc}",
        }
        assert set(list(moves)[1:]) <= set(command)
        command = [moves.get(each, each) for each in command]
        with running(self._inside(command, variables), self.workdir) as server:
            server.url, server.grpc_address = f"http://127.0.0.1:{http}", f"127.0.0.1:{grpc}"
            yield server


def _python_for_strangers():
    """Root's own Python may lie in root's home, which others cannot enter."""
    for python in (Path(sys.executable).resolve(), Path("/usr/bin/python3")):
        # Through env, because setpriv still has root's rights when it starts a program.
        trial = [*_AS_STRANGER, "env", python, "-c", "import ensurepip"]
        if subprocess.run(trial, capture_output=True, cwd="/").returncode == 0:
            return python
    raise AssertionError("No Python that any user can run has venv. Install python3-venv.")
