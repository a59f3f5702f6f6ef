import json
import re
import signal
import socket
import subprocess
import sys

import pytest

import surehand as package
from support.projects import ECHO, assert_plain_error, write_tree
from support.servers import HOSTS, is_running, pack, serve, surehand, wait_for

HEAVY = ("torch", "kserve", "transformers", "numpy")


@pytest.fixture
def echo(tmp_path):
    return write_tree(tmp_path, {"echo.py": ECHO}) / "echo.py"


@pytest.mark.parametrize(
    "arguments",
    [
        ["-c", "from surehand import Handler, TextClassifier, guarded, place"],
        ["-m", "surehand", "--help"],
    ],
)
def test_importing_and_asking_for_help_import_nothing_heavy(arguments):
    result = surehand("-X", "importtime", *arguments, command=[sys.executable])
    imported = set(re.findall(r"\| +([\w.]+)$", result.stdout, re.MULTILINE))
    assert result.returncode == 0
    assert "surehand" in imported
    assert not imported & set(HEAVY)


def test_every_public_name_resolves():
    assert "Handler" in package.__all__
    assert all(callable(getattr(package, name)) for name in package.__all__)
    assert not hasattr(package, "Engine")


@pytest.mark.parametrize("name", ["my-news", "test", "3d"])
def test_new_makes_a_project_that_passes_its_test_and_packs(tmp_path, name):
    assert surehand("new", name, cwd=tmp_path).returncode == 0
    tests = surehand("-m", "pytest", name, command=[sys.executable], cwd=tmp_path)
    assert " 2 passed in " in tests.stdout
    pack(tmp_path / name, tmp_path / "dist")
    (tmp_path / name / "handler.py").write_text("mine")
    assert_plain_error(surehand("new", name, cwd=tmp_path), "exists")
    assert (tmp_path / name / "handler.py").read_text() == "mine"


@pytest.mark.parametrize("host", HOSTS)
def test_two_servers_coexist_print_a_curl_that_works_and_leave_nothing_behind(echo, tmp_path, host):
    scratch = tmp_path / "t"
    scratch.mkdir()
    with (
        serve(echo, host=host, env={"TMPDIR": str(scratch)}) as first,
        serve(echo, host=host) as second,
    ):
        for server, ending in [(first, signal.SIGINT), (second, signal.SIGKILL)]:
            curl = re.search(r"^  (curl .*)$", server.log, re.MULTILINE)[1]
            answer = subprocess.run(
                ["sh", "-c", f"{curl} -s --noproxy '*'"], capture_output=True
            ).stdout
            assert json.loads(answer) == {"predictions": ["it's an example"]}
            family = server.descendants()
            assert family
            server.process.send_signal(ending)
            server.process.wait(60)
            wait_for(
                lambda family=family: not any(map(is_running, family)), "its processes to end", 20
            )
    assert first.process.returncode == 0
    assert list(scratch.iterdir()) == []


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("import surehand_no_such_module\n", "No module named 'surehand_no_such_module'"),
        (
            ECHO + "    def load(self, *_): raise ValueError('bad weights')\n",
            "Echo.load failed: ValueError: bad weights",
        ),
        (ECHO + "    def load(self, *_): __import__('os')._exit(4)\n", "while it loaded the model"),
    ],
    ids=["import", "load", "crash"],
)
def test_a_load_error_is_the_last_line(echo, host, code, said):
    echo.write_text(code)
    assert_plain_error(surehand("serve", echo, "--server", host, "--port", "0"), said)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["missing.py"], "There is no file or folder at missing.py."),
        (["./missing"], "There is no file or folder at ./missing."),
        (["echo.py", "--model-dir", "./missing"], "There is no file or folder at ./missing."),
        (["echo.py", "--config", "missing.yaml"], "Cannot read the config missing.yaml"),
        (["."], "To serve a handler, name its file, as in echo.py"),
        (["echo.py", "--set", "worker=2"], 'Did you mean "workers"?'),
        (["echo.py", "--workers", "0"], "--workers: workers must be a whole number"),
        (["echo.py", "--name", "a/b"], "cannot be a model's name"),
    ],
)
def test_a_mistake_gets_one_plain_line(echo, arguments, said):
    result = surehand("serve", "--port", "0", *arguments, cwd=echo.parent)
    assert_plain_error(result, said)
    assert result.stdout.count("\n") == 1


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("flag", ["--port", "--grpc-port"])
def test_a_taken_port(echo, host, flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = surehand("serve", echo, "--server", host, "--port", "0", flag, port)
    assert (result.returncode, result.stdout) == (
        1,
        f"error: Port {port} is in use: choose another with {flag}.\n",
    )


def test_without_java_torchserve_says_so_and_the_built_in_server_works(echo):
    no_java = {"PATH": str(echo.parent), "JAVA_HOME": ""}
    assert_plain_error(surehand("serve", echo, "--server", "torchserve", env=no_java), "needs Java")
    with serve(echo, env=no_java) as server:
        assert server.predict(["a"]) == ["a"]


def test_a_torchserve_worker_that_cannot_even_start_is_reported(echo, tmp_path):
    broken = write_tree(tmp_path / "lib", {"torch.py": "raise ImportError('a broken torch')"})
    arguments = ["--server", "torchserve", "--port", "0", "--workers", "1"]
    result = surehand("serve", echo, *arguments, env={"PYTHONPATH": str(broken)})
    assert_plain_error(result, "worker died")
    assert "a broken torch" in result.stdout


def test_a_missing_extra_names_its_install_command(tmp_path):
    write_tree(tmp_path, {"config.json": '{"architectures": ["BertForSequenceClassification"]}'})
    hidden = "import sys; sys.modules['transformers'] = None; import surehand.__main__"
    result = surehand("serve", tmp_path, "--port", "0", command=[sys.executable, "-c", hidden])
    assert_plain_error(result, "pip install transformers")
