"""The command, with real workers."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import joblib
import pyarrow.parquet as pq
import pytest

from support.projects import assert_plain_error, write_tree
from support.servers import REPO, SUREHAND, running, surehand, wait_for

UNRULY = """
import os, time
from surehand import Handler, InvalidInput


def is_set(flag):
    return os.path.exists(os.path.join("..", "flags", flag))


class Unruly(Handler):
    def load(self, model_dir, device):
        assert not is_set("no-load"), "the weights are gone"

    def predict(self, texts: list[str], times: int = 1):
        if times < 1:
            raise InvalidInput("times must be 1 or more")
        if times > 1 and "once" in texts:
            raise InvalidInput("this cannot be repeated")
        for text in texts:
            with open(os.path.join("..", "seen"), "a") as seen:
                print(text, file=seen)
            assert text != "raise"
            while text == "wait" and is_set("wait"):
                time.sleep(0.01)
            if text == "vanish" and is_set("vanish"):
                os.rename("../flags/vanish", "../flags/no-load")
                os._exit(1)
            if text == "crash":
                os._exit(1)
        return [text * times for text in texts]
"""
ARGUMENTS = ["predict", "model", "--input", "in.txt", "--set", "device=cpu", "--output"]


@pytest.fixture
def project(tmp_path):
    (tmp_path / "flags").mkdir()
    return write_tree(tmp_path, {"model/handler.py": UNRULY})


def predict(project, *flags, texts=None, output="out.jsonl"):
    if texts is not None:
        (project / "in.txt").write_text("".join(f"{text}\n" for text in texts))
    return surehand(*ARGUMENTS, output, *flags, cwd=project)


def outcomes(project):
    lines = list(map(json.loads, (project / "out.jsonl").read_text().splitlines()))
    assert [line["row"] for line in lines] == list(range(len(lines)))
    return [line["answer"] if "answer" in line else line["code"] for line in lines]


@pytest.mark.slow
def test_the_guide(tmp_path):
    guide = (REPO / "docs/guides/predict.md").read_text()

    def blocks(language):
        return re.findall(rf"(?ms)^```{language}\n(.*?)^```", guide)

    reviews, scores = blocks("csv")
    write_tree(tmp_path, {"tone/handler.py": blocks("python")[0], "reviews.csv": reviews})
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    script = "".join(each for each in blocks("sh") if "surehand predict" in each)
    environment = {"PATH": path, "SUREHAND_DEVICE": "cpu"}
    result = surehand("-ec", script, command=["sh"], cwd=tmp_path, env=environment)
    assert result.returncode == 0, result.stdout
    assert "1 invalid_input, first at row 1: the review is blank" in result.stdout
    assert (tmp_path / "scores.jsonl").read_text() == blocks("jsonl")[0]
    assert (tmp_path / "scores.csv").read_text() == scores
    (nightly,) = (tmp_path / "scores").glob("*.parquet")
    assert pq.read_table(nightly)["answer_words"].to_pylist() == [4, None, 2]


def test_a_killed_run_resumes_and_then_changes_nothing(project):
    texts = [*map(str, range(100)), "wait", "raise", *map(str, range(100, 200))]
    write_tree(project, {"in.txt": "\n".join(texts), "flags/wait": ""})
    output = project / "out.jsonl"
    with running([*SUREHAND, *ARGUMENTS, output], project) as first:
        wait_for(lambda: output.exists() and output.read_text().count("\n") == 96, "three chunks")
        assert_plain_error(predict(project), "Another run")
        first.process.kill()
        first.process.wait()
    (project / "flags/wait").unlink()
    assert_plain_error(predict(project, "--parameter", "times=2"), "parameters", "--force")
    assert "resuming at row 96" in predict(project).stdout
    assert outcomes(project) == [text.replace("raise", "model_failed") for text in texts]
    assert (project / "seen").read_text().split().count("95") == 1
    before = output.stat().st_mtime_ns
    again = predict(project)
    assert (again.returncode, output.stat().st_mtime_ns) == (0, before)
    assert "201 answered, 1 failed" in again.stdout
    assert_plain_error(predict(project, texts=["new"]), "the input has changed", "--force")


@pytest.mark.parametrize(
    ("flags", "output", "message"),
    [
        (["--parameter", "time=2"], "out.csv", 'Did you mean "times"?'),
        (["--parameter", "times=0"], "out.csv", "times must be 1 or more"),
        ([], "out.xlsx", "must end in"),
        (["--input", "out.csv"], "out.csv", "is the input"),
    ],
)
def test_a_mistake_stops_the_run_and_replaces_nothing(project, flags, output, message):
    write_tree(project, {output: "mine"})
    result = predict(project, "--force", *flags, texts="ab", output=output)
    assert_plain_error(result, message)
    assert "?." not in result.stdout
    assert (project / output).read_text() == "mine"


@pytest.mark.slow
def test_a_crash_fails_its_row_alone_whatever_the_servers_limits(project):
    texts = [*map(str, range(20)), "crash", *map(str, range(2000))]
    limits = ["timeout=2", "max_queue=1", "max_items=1", "max_batch_size=8"]
    result = predict(project, "--workers", 2, *(f"--set={each}" for each in limits), texts=texts)
    assert result.returncode == 0, result.stdout
    assert outcomes(project) == [text.replace("crash", "worker_died") for text in texts]


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_stop_signal_keeps_the_rows_for_a_table(project, number):
    texts = [*map(str, range(64)), "wait"]
    write_tree(project, {"in.txt": "\n".join(texts), "flags/wait": ""})
    journal = project / ".out.csv.surehand-answers"
    with running([*SUREHAND, *ARGUMENTS, "out.csv"], project) as first:
        wait_for(lambda: journal.exists() and journal.read_text().count("\n") == 64, "two chunks")
        first.process.send_signal(number)
        assert first.process.wait() == 130
    assert not (project / "out.csv").exists()
    (project / "flags/wait").unlink()
    assert "resuming at row 64" in predict(project, output="out.csv").stdout
    assert (project / "out.csv").read_text().split()[1:] == [f"{each},{each},," for each in texts]


@pytest.mark.slow
def test_a_model_that_stops_loading_blames_no_row(project):
    texts = [*map(str, range(40)), "vanish", "last"]
    write_tree(project, {"flags/vanish": ""})
    assert_plain_error(predict(project, texts=texts), "the weights are gone", "resume")
    assert outcomes(project) == texts[:32]
    (project / "flags/no-load").unlink()
    assert predict(project).returncode == 0
    assert outcomes(project) == texts


LOOKUP = """
import asyncio, os
from surehand import Handler, RequestError


class Lookup(Handler):
    async def preprocess(self, text: str):
        if os.path.exists("../flags/down") or text == "unlucky":
            raise RequestError("the database is down", status=503, code="database")
        if text == "hang" or os.path.exists("../flags/slow"):
            await asyncio.Event().wait()
        return text

    def predict(self, texts):
        return texts
"""


@pytest.mark.slow
def test_an_outage_stops_the_run_but_a_hung_or_failed_lookup_is_its_rows(project):
    write_tree(project, {"model/handler.py": LOOKUP})
    limits = ["--set=timeout=1", "--set=chunk_timeout=0.2", "--set=max_concurrency=2"]
    result = predict(project, *limits, texts=["hang", "hang", "a", "unlucky"])
    assert result.returncode == 0, result.stdout
    late = ["deadline_exceeded"] * 2
    assert outcomes(project) == [*late, "a", "database"]
    lines = (project / "out.jsonl").read_text().splitlines(keepends=True)
    write_tree(project, {"out.jsonl": "".join(lines[:3]), "flags/down": ""})
    assert_plain_error(predict(project), "had answered: the database is down", "resume")
    assert_plain_error(predict(project, "--force"), "none of the rows", "--keep-going")
    assert outcomes(project) == [*late, "a"]
    assert predict(project, "--keep-going").returncode == 0
    assert outcomes(project) == [*late, "a", "database"]


@pytest.mark.slow
def test_a_database_that_hangs_blames_no_row(project):
    write_tree(project, {"model/handler.py": LOOKUP})
    predict(project, texts="ab")
    first_line = (project / "out.jsonl").read_text().splitlines(keepends=True)[0]
    write_tree(project, {"out.jsonl": first_line, "flags/slow": ""})
    result = predict(project, "--set=timeout=0.5", "--set=chunk_timeout=0.2")
    assert_plain_error(result, "had answered", "within timeout")
    assert outcomes(project) == ["a"]


@pytest.mark.slow
def test_bad_rows_at_the_start_do_not_stop_the_run(project):
    write_tree(project, {"model/handler.py": LOOKUP})
    result = predict(project, "--set=max_batch_size=4", texts=["unlucky"] * 300 + ["a"] * 20)
    assert result.returncode == 0, result.stdout[-500:]
    assert outcomes(project) == ["database"] * 300 + ["a"] * 20


@pytest.mark.slow
def test_a_first_row_that_a_parameter_rules_out_fails_alone(project):
    flags = ["--parameter=times=2", "--set=max_batch_size=1"]
    assert predict(project, *flags, texts=["once", "a"]).returncode == 0
    assert outcomes(project) == ["invalid_input", "aa"]


@pytest.mark.slow
def test_a_handler_that_fails_on_every_row_of_a_long_file_stops_the_run(project):
    assert_plain_error(predict(project, texts=["raise"] * 20), "none of the rows", "AssertionError")
    assert not (project / "out.jsonl").exists()


@pytest.mark.slow
def test_a_call_to_another_model_blames_no_row(project):
    handler = LOOKUP.replace("return text\n", "return await call('other', [text])\n")
    write_tree(project, {"model/handler.py": f"from surehand import call{handler}"})
    assert_plain_error(predict(project, texts="a"), "predict runs one model", "surehand serve")


@pytest.mark.slow
def test_a_full_disk_stops_the_run(project):
    texts = list(map(str, range(500)))
    write_tree(project, {"in.txt": "\n".join(texts)})
    limited = ["sh", "-c", 'ulimit -f 20000 && exec "$@"', "sh", *SUREHAND]
    flags = ["--parameter", "times=20000"]
    result = surehand(*ARGUMENTS, "out.jsonl", *flags, command=limited, cwd=project)
    assert_plain_error(result, "Cannot write out.jsonl", "resume")
    assert "resuming" in predict(project, *flags).stdout
    assert outcomes(project) == [text * 20000 for text in texts]


@pytest.mark.slow
def test_a_folder_on_a_terminal(project):
    write_tree(project, {"files/b.png": "b", "files/a.wav": b"\xff", "files/notes.txt": "c"})
    handler = UNRULY.replace("list[str]", "list[bytes]").replace("text * times", "text.decode()")
    write_tree(project, {"model/handler.py": handler})
    reader, terminal = pty.openpty()
    command, shown = [*SUREHAND, *ARGUMENTS, "out.jsonl", "--input", "files"], b""
    with subprocess.Popen(
        command, cwd=project, stdout=terminal, env=os.environ | {"TERM": "xterm"}
    ):
        os.close(terminal)
        with suppress(OSError), os.fdopen(reader, "rb", 0) as screen:
            while more := screen.read(1000):
                shown += more
    assert b"0 of 2 rows" in shown
    assert outcomes(project) == ["model_failed", "b"]
    assert '{"row":1,"file":"b.png","answer":"b"}' in (project / "out.jsonl").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("has_names", [True, False])
def test_a_scikit_learn_model_gets_numbers_in_its_own_order(tmp_path, has_names):
    import pandas as pd
    from sklearn.linear_model import LinearRegression

    table = pd.DataFrame({"a": [1.5, 2, 4], "b": [3, -1, 2]})
    model = LinearRegression().fit(table if has_names else table.values, table.a + 10 * table.b)
    (tmp_path / "model").mkdir()
    joblib.dump(model, tmp_path / "model/model.joblib")
    table[["b", "a"] if has_names else ["a", "b"]].to_csv(tmp_path / "in.csv", sep=";", decimal=",")
    assert predict(tmp_path, "--input", "in.csv").returncode == 0
    assert outcomes(tmp_path) == pytest.approx([31.5, -8, 24])
