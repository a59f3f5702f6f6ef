"""surehand as people get it: installed outside the checkout."""

import sys
import venv

import pytest

from support.servers import HOSTS, REPO, pack, serve, surehand

pytestmark = pytest.mark.slow


def succeed(*command, **how):
    result = surehand(command=list(map(str, command)), **how)
    assert result.returncode == 0, result.stdout
    return result.stdout


def wheel(folder):
    succeed(sys.executable, "-m", "build", "--outdir", folder, REPO)
    return next(folder.glob("*.whl"))


def git_url(folder):
    return f"git+{REPO.as_uri()}"


@pytest.mark.parametrize("distribution", [wheel, git_url])
def test_new_pack_and_serve(tmp_path, distribution):
    """Only the declared dependencies are there, at the pinned versions."""
    venv.create(tmp_path / "venv", symlinks=True)
    python, command = tmp_path / "venv/bin/python", [tmp_path / "venv/bin/surehand"]
    install = ["install", "--no-compile", "--constraint", REPO / "constraints.txt"]
    succeed(sys.executable, "-m", "pip", "--python", python, *install, distribution(tmp_path))
    home = succeed(python, "-c", "import surehand; print(surehand.__file__)", cwd=tmp_path)
    assert home.startswith(str(tmp_path))
    succeed(*command, "new", "news", cwd=tmp_path)
    archive = pack("news/handler.py", tmp_path / "dist", command=command, cwd=tmp_path)
    for host in HOSTS:
        with serve(archive, host=host, command=command, cwd=tmp_path) as server:
            assert server.predict(["great"]) == [{"label": "POSITIVE", "score": 2.0}]
