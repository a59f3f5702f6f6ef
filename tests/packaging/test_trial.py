"""The trial is offline, has empty caches, and does not pass on files outside the archive."""

import json
import socket
import sqlite3
import sys
import textwrap
import venv
from pathlib import Path

import pytest

from support.projects import ECHO, assert_plain_error, write_tree
from support.servers import surehand
from surehand.packaging.outside_files import outside_files


def pack_loading(folder, code, env=None, **how):
    """Pack a handler whose `load` runs `code`, in which OUTSIDE is the model folder's parent."""
    header = f"import os, sys\nfrom pathlib import Path\nOUTSIDE = Path({str(folder)!r})\n"
    body = textwrap.indent(textwrap.dedent(code), " " * 8)
    handler = f"{header}{ECHO}\n    def load(self, model_dir, device):\n{body}\n"
    write_tree(folder, {"news/handler.py": handler})
    env = {"HOME": str(folder / "home"), **(env or {})}
    return surehand("pack", "news", "--name", "m", "--out", "out", cwd=folder, env=env, **how)


def assert_refused(result, folder, *phrases):
    assert_plain_error(result, "failed its trial run", "--no-trial", *phrases)
    assert not (folder / "out").exists()


def test_a_file_read_by_its_original_path_is_named(tmp_path):
    write_tree(tmp_path, {"news/labels.txt": "a"})
    result = pack_loading(tmp_path, "(OUTSIDE / 'news/labels.txt').read_text()")
    assert_refused(result, tmp_path, f"'{tmp_path}/news/labels.txt' outside", "model folder")


def test_a_file_that_only_native_code_reads_is_named(tmp_path):
    (tmp_path / "news").mkdir()
    sqlite3.connect(tmp_path / "news/words.db").execute("create table words (word)")
    code = (
        "import sqlite3; sqlite3.connect(OUTSIDE / 'news/words.db').execute('select * from words')"
    )
    assert_refused(pack_loading(tmp_path, code), tmp_path, f"'{tmp_path}/news/words.db' outside")


def test_a_file_read_by_a_relative_path_gets_the_same_advice(tmp_path):
    write_tree(tmp_path, {"labels.txt": "a"})
    result = pack_loading(tmp_path, "Path('../labels.txt').read_text()")
    assert result.returncode == 1
    assert "open it through model_dir" in result.stdout


def test_a_handler_may_handle_signals(tmp_path):
    code = """
        import signal
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 0.0002, 0.0002)
        for _ in range(5000):
            os.listdir(".")
        signal.setitimer(signal.ITIMER_REAL, 0)
    """
    result = pack_loading(tmp_path, code)
    assert result.returncode == 0, result.stdout


def test_the_home_folder_is_empty(tmp_path):
    write_tree(tmp_path, {"home/models/labels.txt": "a"})
    result = pack_loading(tmp_path, "(Path.home() / 'models/labels.txt').read_text()")
    assert_refused(result, tmp_path, "~/models/labels.txt", "empty home folder")


def test_a_handler_may_use_its_own_services_secrets_and_scratch_files(tmp_path):
    user_site = f"home/.local/lib/python3.{sys.version_info.minor}/site-packages"
    files = {
        "home/.pgpass": "a",
        "news/.env": "A=1",
        "ca.pem": "a",
        "audit.log": "a",
        "cache/a": "",
    }
    write_tree(tmp_path, files)
    sqlite3.connect(tmp_path / "state.db").execute("create table seen (text)")
    with socket.create_server(("127.0.0.1", 0)) as database:
        code = f"""
            import mimetypes, site, socket, sqlite3, subprocess, tempfile
            socket.create_connection({database.getsockname()}).close()
            sqlite3.connect(OUTSIDE / "state.db").execute("create table if not exists seen (text)")
            for file in (Path.home() / ".pgpass", OUTSIDE / "news/.env", OUTSIDE / "ca.pem"):
                file.read_text()
            for file in (OUTSIDE / "written.txt", Path(tempfile.mkdtemp(), "a")):
                file.write_text("a"), file.read_text()
            (OUTSIDE / "audit.log").open("a").close()
            os.listdir(OUTSIDE), mimetypes.init(), subprocess.run(["ls"], capture_output=True)
            try:
                (OUTSIDE / "optional.txt").read_text()
            except FileNotFoundError:
                pass
            assert site.getusersitepackages() == str(OUTSIDE / "{user_site}")
            assert not {{"HF_HUB_CACHE", "XDG_CACHE_HOME", "TORCH_HOME"}} & set(os.environ)
            assert os.environ["CACHE_SECONDS"] == "5" and os.environ["CACHE_PREFIX"] == ""
        """
        caches = dict.fromkeys(
            ("HF_HUB_CACHE", "XDG_CACHE_HOME", "TORCH_HOME"), f"{tmp_path}/cache"
        )
        result = pack_loading(tmp_path, code, {**caches, "CACHE_SECONDS": "5", "CACHE_PREFIX": ""})
    assert "Echo answered 1 of 1 examples" in result.stdout


@pytest.mark.parametrize(
    ("name", "is_outside"),
    [
        ("on_path/module.py", False),
        ("on_path/package/data/words.txt", False),
        ("on_path/package.egg-info/PKG-INFO", False),
        ("on_path/models/weights.bin", True),
        ("editable project/src/package/words.txt", False),
        ("editable project/weights.bin", True),
        ("site-packages/en_core_web_sm/weights.bin", False),
        ("site-packages/../weights.bin", True),
        ("archive/model/weights.bin", False),
        ("archive-2/weights.bin", True),
        ("not_installed/module.py", True),
        ("anywhere/libcudnn.so.9", False),
    ],
)
def test_installed_code_is_told_from_the_models_beside_it(tmp_path, name, is_outside):
    origin = {"url": (tmp_path / "editable project").as_uri(), "dir_info": {"editable": True}}
    files = {
        "site-packages/package-1.dist-info/direct_url.json": json.dumps(origin),
        "on_path/package/__init__.py": "",
        "editable project/src/package/__init__.py": "",
    }
    write_tree(tmp_path, {**files, name: "a"})
    import_path = [str(tmp_path / "site-packages"), str(tmp_path / "on_path")]
    found = outside_files([(f"{tmp_path}/{name}", 0)], tmp_path / "archive", import_path, 2**63)
    assert found == ([(tmp_path / name).resolve()] if is_outside else [])


@pytest.mark.slow
def test_packages_in_the_users_site_still_import(tmp_path):
    venv.create(tmp_path / "venv", system_site_packages=True, symlinks=True)
    user_site = f"home/.local/lib/python3.{sys.version_info.minor}/site-packages"
    paths = "\n".join(each for each in sys.path if Path(each).name in ("src", "site-packages"))
    write_tree(tmp_path, {f"{user_site}/mine.py": "A = 1", f"{user_site}/others.pth": paths})
    command = [tmp_path / "venv/bin/python", "-m", "surehand"]
    assert "Echo answered" in pack_loading(tmp_path, "import mine", command=command).stdout


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_files_of_native_model_readers_are_seen_and_their_libraries_own_are_not(tmp_path):
    import onnx.parser
    import torch
    from safetensors.torch import save_file

    torch.jit.script(torch.nn.Linear(1, 1)).save(tmp_path / "a.pt")
    save_file({"weight": torch.ones(1)}, tmp_path / "b.safetensors")
    graph = '<ir_version: 8, opset_import: ["": 17]> g (float[1] x) => (float[1] y) {y = Abs(x)}'
    onnx.save(onnx.parser.parse_model(graph), tmp_path / "c.onnx")
    code = """
        import onnxruntime, pandas, safetensors.torch, sklearn.datasets, soundfile, torch
        sklearn.datasets.load_sample_images(), pandas.Timestamp.now("Europe/Paris")
        torch.jit.load(OUTSIDE / "a.pt")
        safetensors.torch.load_file(OUTSIDE / "b.safetensors")
        onnxruntime.InferenceSession(OUTSIDE / "c.onnx")
    """
    assert_refused(pack_loading(tmp_path, code), tmp_path, f"'{tmp_path}/a.pt' and 2 more files")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["AutoConfig", "BertTokenizer"])  # The second raises no error.
def test_a_model_in_the_hugging_face_cache_does_not_count(tmp_path, kind):
    model = "cache/hub/models--some--id"
    config = {f"{model}/snapshots/{'0' * 40}/config.json": '{"model_type": "bert"}'}
    write_tree(tmp_path, {f"{model}/refs/main": "0" * 40, **config})
    code = f"import transformers; transformers.{kind}.from_pretrained('some/id')"
    result = pack_loading(tmp_path, code, {"HF_HOME": f"{tmp_path}/cache", "HF_HUB_OFFLINE": "1"})
    assert_refused(result, tmp_path, "for some/id,", "Give that id as --model-dir")


@pytest.mark.slow
def test_torch_hub_finds_no_cache_and_cannot_download(tmp_path):
    import torch

    (tmp_path / "cache/hub/checkpoints").mkdir(parents=True)
    torch.save({}, tmp_path / "cache/hub/checkpoints/weights.pt")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}/weights.pt"
        code = f"import torch; torch.hub.load_state_dict_from_url({url!r})"
        result = pack_loading(tmp_path, code, {"TORCH_HOME": f"{tmp_path}/cache"})
    assert_refused(result, tmp_path, "torch.hub cannot download", "model folder")


def test_pack_ends_with_a_warning_if_the_model_fell_back(tmp_path):
    write_tree(tmp_path, {"news/handler.py": ECHO})
    flags = "--set", "precision=tf32", "--set", "device=cpu"
    result = surehand("pack", "news", "--name", "m", "--out", "out", *flags, cwd=tmp_path)
    assert result.returncode == 0, result.stdout
    assert "Warning: the model fell back on this machine. It runs in eager float32" in result.stdout
