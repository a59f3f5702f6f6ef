"""The command: its output, its exit status, what it finds from a path, and how it writes."""

import json
import re

import pytest
from typer.testing import CliRunner

from support.projects import write_tree
from support.servers import REPO, surehand
from surehand.check.findings import CODES
from surehand.cli.main import app

from .samples import ONE_WORKER, SIMPLE_TRANSFORMERS_REPORT, archive, config, models, snapshot

MANUAL = (REPO / "docs/reference/check.md").read_text()


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*arguments):
    return CliRunner().invoke(app, ["check", *map(str, arguments)], catch_exceptions=False)


def test_the_manuals_example(tmp_path):
    text, shown = re.findall(r"^```(?:properties|text)\n(.*?)^```", MANUAL, re.M | re.S)
    config(tmp_path, text)
    archive(tmp_path / "model-store" / "testmodel.mar")
    result = surehand("check", "config.properties", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (1, shown)


def test_the_manual_lists_every_code_and_each_has_a_rule():
    assert sorted(re.findall(r"^\| `([a-z-]+)` \|", MANUAL, re.M)) == sorted(CODES)
    rules = "".join(file.read_text() for file in (REPO / "src/surehand/check/rules").glob("*.py"))
    assert set(re.findall(r'Finding\(\s*"([a-z-]+)"', rules)) == set(CODES)


def test_json_says_what_the_text_says(tmp_path):
    config(tmp_path, SIMPLE_TRANSFORMERS_REPORT)
    archive(tmp_path / "model-store" / "model.mar")
    text, as_json = run("."), run(".", "--format", "json")
    report = json.loads(as_json.stdout)
    assert (text.exit_code, as_json.exit_code, len(report["findings"])) == (1, 1, 5)
    for each in report["findings"]:
        assert f"{each['severity']}[{each['code']}]: {each['message']}" in text.stdout
        assert f"--> {each['file']}:{each['line']}\n" in text.stdout
        assert each["effect"] in text.stdout
    for field in {*report, *report["findings"][0]}:
        assert f"`{field}`" in MANUAL
    fixed = run(".", "--format", "json", "--fix")
    assert (fixed.exit_code, len(json.loads(fixed.stdout)["fixed"])) == (0, 5)
    assert json.loads(fixed.stdout)["models"][0]["batchSize"] == 8


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (["gone"], "does not exist"),
        (["empty"], "holds no config.properties"),
        (["notes.txt"], "is not a config.properties"),
        (["huge.properties"], "too large"),
        (["config.properties", "--model-store", "gone"], "is not a folder"),
        (["x" * 300], "too long"),
    ],
)
def test_exit_2(tmp_path, arguments, phrase):
    write_tree(tmp_path, {"empty/a": "", "notes.txt": "hello", "config.properties": ""})
    with (tmp_path / "huge.properties").open("wb") as file:
        file.truncate(10**11)
    result = run(*arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert result.stderr.startswith("error: ")
    assert phrase in result.stderr


def test_a_fault_of_its_own_is_exit_2_too(tmp_path, monkeypatch):
    monkeypatch.setattr("surehand.check.autofix.findings_for", lambda _: {}["hunter2"])
    result = run(config(tmp_path, ""))
    assert (result.exit_code, "hunter2" in result.output) == (2, False)


@pytest.mark.parametrize("stated", ["", "model-store", "/mnt/models/model-store", "{}/model-store"])
def test_the_store_is_found_from_the_config(tmp_path, stated):
    archive(tmp_path / "out" / "model-store" / "m.mar")
    line = f"model_store={stated.format(tmp_path / 'out')}\n" if stated else ""
    path = config(tmp_path / "out" / "config", line + snapshot(file="other.mar"))
    assert "error[missing-archive]" in run(path).stdout


def test_a_store_that_is_elsewhere_is_no_error(tmp_path):
    result = run(config(tmp_path, "model_store=/no/such/store\n" + snapshot()))
    assert result.exit_code == 0
    assert "warning[missing-archive]: there is no folder /no/such/store\n" in result.stdout
    assert "correct model_store, or add --model-store DIR" in result.stdout


def test_no_model_is_said_to_run_on_a_server_that_stops(tmp_path):
    archive(tmp_path / "model-store" / "m.mar")
    output = run(config(tmp_path, "job_queue_size=ten\n" + models())).stdout
    assert "will not serve" in output
    assert "runs with" not in output


@pytest.mark.parametrize("form", ["text", "json"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.properties", "keystore_pass=hunter2 \nkeystore_pass='hunter2' # x"),
        ("a.properties", "keystore_pass=\\\n  hunter2\\u \n"),
        ("a.properties", b"keystore_pass=\\\n  hunter2\xe9\n"),
        ("a.properties", "keystore_pass=a$$hunter2$$"),
        ("a.properties", "KEYSTORE_PASS hunter2\nAWS_SECRET_ACCESS_KEY: hunter2\nHF_TOKEN=hunter2"),
        ("a.properties", "io_ratio=1\\\nkeystore_pass=hunter2"),
        ("a.properties", "vmargs -Djavax.net.ssl.keyStorePassword=hunter2"),
        ("a.properties", "load_models='https://me:hunter2@host/a.mar?signature=hunter2'"),
        ("a.properties", "private_key_file=-----BEGIN\n" + "hunter2A" * 8),
        ("a.yaml", "handler:\n  password: *hunter2"),
        ("a.yaml", "handler:\n  api_key: hunter2: x"),
    ],
)
def test_secrets_are_never_echoed(tmp_path, form, name, text):
    output = run(write_tree(tmp_path, {name: text}) / name, "--format", form).output
    assert "effect" in output
    assert "hunter2" not in output + run(name, "--fix", "--format", form).output


def test_control_characters_are_never_echoed(tmp_path):
    archive(tmp_path / "model-store" / "m\x07.mar", "\x1b]0;x\u202e", yaml=ONE_WORKER)
    output = run(config(tmp_path, "a\x07\\u001b=\x08\n" + models())).output
    assert output.replace("\n", "").isprintable()
    assert r"\x1b]0;x\u202e 1.0 (m\x07.mar)" in output


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_fix_keeps_line_endings_mode_and_links(tmp_path, end):
    text = "# caf\xe9\n\nio_ratio = 5 # few\nload_models=all\nNUM_WORKERS=2"
    real = config(tmp_path / "real", text.replace("\n", end))
    real.chmod(0o640)
    (tmp_path / "config.properties").symlink_to(real)
    archive(tmp_path / "model-store" / "m.mar")
    result = run("config.properties", "--fix")
    assert 'gave "m" minWorkers 2 and maxWorkers 2, from "NUM_WORKERS"' in result.stdout
    expected = (
        "# caf\xe9\n\n# few\nio_ratio = 5\nload_models=all\n# NUM_WORKERS=2\n"
        'models={"m":{"1.0":{"minWorkers":2,"maxWorkers":2}}}'
    )
    assert real.read_bytes() == expected.replace("\n", end).encode()
    assert (real.stat().st_mode & 0o777, list(real.parent.iterdir())) == (0o640, [real])
    before = real.stat()
    assert "fixed" not in run("config.properties", "--fix").stdout
    assert real.stat().st_ino == before.st_ino


def test_a_failed_write_leaves_the_file_whole(tmp_path, monkeypatch):
    def fail(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", fail)
    path = config(tmp_path, "io_ratio=5 ")
    assert run(path, "--fix").exit_code == 2
    assert (path.read_text(), list(tmp_path.iterdir())) == ("io_ratio=5 ", [path])


@pytest.mark.parametrize("codec", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize(("name", "text"), [("a.properties", "io_ratio=5"), ("a.yaml", "a: 5")])
def test_other_encodings_are_named_and_converted(tmp_path, codec, name, text):
    text = f"# caf\xe9\r\n{text}\r\n"
    (tmp_path / name).write_bytes(text.encode(codec))
    assert re.findall(r"^\w+\[.*?\]", run(name).stdout, re.M) == ["error[encoding]"]
    assert run(name, "--fix").exit_code == 0
    assert (tmp_path / name).read_bytes() == text.encode()
