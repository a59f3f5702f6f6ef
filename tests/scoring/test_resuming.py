import json
import os
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.projects import write_tree
from surehand.core.errors import SetupError
from surehand.core.scratch import scratch_folder
from surehand.repository.sources import open_source
from surehand.scoring.checkpoint import Checkpoint
from surehand.scoring.fingerprint import Fingerprint, fingerprint_of
from surehand.scoring.inputs import open_input

JOB = Fingerprint({"the input": "a"}, {}, {})
RESULTS = st.lists(
    st.text().map(lambda text: {"answer": text}) | st.just({"error": "é\n", "code": "bad"}),
    min_size=1,
)


def run(output, results, job=JOB, is_table=False):
    with Checkpoint(output, is_table) as checkpoint:
        checkpoint.resume(job)
        if not checkpoint.is_finished:
            checkpoint.begin(job)
            checkpoint.append(results[checkpoint.summary.rows :])
            if is_table:
                checkpoint.finish_table(lambda file: file.write(b"table"))
        return checkpoint.summary


@settings(max_examples=40)
@given(RESULTS, st.lists(st.tuples(st.floats(0, 1), st.integers(0, 3)), max_size=3))
def test_a_journal_cut_at_any_byte_resumes_to_the_same_output(results, cuts):
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "out.jsonl")
        summary, whole = run(output, results), output.read_bytes()
        for share, zeros in cuts:
            output.write_bytes(whole[: int(share * len(whole))] + b"\0" * zeros)
            assert run(output, results) == summary
            assert output.read_bytes() == whole
    lines = map(json.loads, whole.splitlines())
    assert list(lines) == [{"row": row, **each} for row, each in enumerate(results)]


@pytest.mark.parametrize("is_table", [False, True])
@pytest.mark.parametrize("content", ["mine", '{"row":1,"answer":1}\n', "[]\n"])
def test_a_users_file_is_left_alone(tmp_path, content, is_table):
    output = write_tree(tmp_path, {"out": content}) / "out"
    with pytest.raises(SetupError, match=r"no record.*--force"):
        run(output, [{"answer": 1}], is_table=is_table)
    assert list(tmp_path.iterdir()) == [output]
    output.unlink()
    run(output, [{"answer": 1}], is_table=is_table)
    output.write_text(content)
    with pytest.raises(SetupError, match=r"not as its run left it.*--force"):
        run(output, [{"answer": 1}], is_table=is_table)
    assert output.read_text() == content


def test_a_file_that_appears_while_the_model_loads_is_left_alone(tmp_path):
    with Checkpoint(tmp_path / "out", is_table=False) as checkpoint:
        checkpoint.resume(JOB)
        write_tree(tmp_path, {"out": "mine"})
        with pytest.raises(SetupError, match="appeared"):
            checkpoint.begin(JOB)
    assert (tmp_path / "out").read_text() == "mine"


def test_a_table_appears_whole_or_not_at_all(tmp_path):
    def fill_the_disk(file):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    with Checkpoint(tmp_path / "out.csv", is_table=True) as checkpoint:
        checkpoint.begin(JOB)
        checkpoint.append([{"error": "no", "code": "bad"}])
        with pytest.raises(SetupError, match=r"out\.csv: No space.*resume"):
            checkpoint.finish_table(fill_the_disk)
        with pytest.raises(SetupError, match="Another run"):
            run(tmp_path / "out.csv", [])
    assert not (tmp_path / "out.csv").exists()
    for _ in range(2):
        assert run(tmp_path / "out.csv", [], is_table=True).failed == 1
    assert {each.name for each in tmp_path.iterdir()} == {"out.csv", ".out.csv.surehand"}


HANDLER = "import helper\n\nopen('table.csv')\n"
PROJECT = {"handler.py": HANDLER, "helper.py": "", "table.csv": "", "vocab.txt": "", "job.log": ""}
PROJECT |= {"prompt.md": "", "README.md": ""}


def fingerprint(folder, parameters=(), columns=(), assignments=(), model_dir=None):
    with scratch_folder() as scratch:
        model = open_source(str(folder / "handler.py"), model_dir, None, [], scratch)
        model = replace(model, config=model.config.with_assignments(assignments))
        return fingerprint_of(model, "", columns, dict(parameters), [folder / "in.txt"])


@pytest.mark.parametrize(
    ("files", "how", "changed"),
    [
        ({"handler.py": HANDLER + "#"}, {}, "the handler's file handler.py"),
        ({"helper.py": "#"}, {}, "the handler's file helper.py"),
        ({"table.csv": "a"}, {}, "the model's file table.csv"),
        ({"vocab.txt": "a"}, {}, "the model's file vocab.txt"),
        ({"best/model.pt": "a"}, {}, "the model's file best/model.pt"),
        ({"runs/best/model.pt": "a"}, {}, "the model's file runs/best/model.pt"),
        ({"prompt.md": "a"}, {}, "the model's file prompt.md"),
        ({}, {"parameters": {"a": "1"}}, "the list of parameters"),
        ({}, {"columns": ["a"]}, "the choice of columns"),
        ({}, {"assignments": ["handler.a=1"]}, "an option of the handler"),
        ({}, {"assignments": ["precision=int8"]}, "the runtime or precision"),
        ({}, {"assignments": ["workers=2", "max_batch_size=1"]}, None),
        (
            dict.fromkeys(
                ["job.log", "README.md", "notes.txt", "other.csv", "other.py", "in.txt"], "a"
            ),
            {},
            None,
        ),
    ],
)
def test_what_counts_as_another_job(tmp_path, files, how, changed):
    before = fingerprint(write_tree(tmp_path, PROJECT))
    assert fingerprint(write_tree(tmp_path, files), **how).difference_from(before) == changed


def overwrite_keeping_size_and_time(path):
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # The clock may be coarse.
        with path.open("r+b") as file:
            file.write(b"!")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_change_that_keeps_a_files_size_and_time_counts(tmp_path):
    write_tree(tmp_path, {**PROJECT, "model.tflite": "", "photos/a.png": "a"})
    os.truncate(tmp_path / "model.tflite", 60_000_000)
    model, photos = fingerprint(tmp_path), open_input(tmp_path / "photos", []).digest()
    overwrite_keeping_size_and_time(tmp_path / "model.tflite")
    overwrite_keeping_size_and_time(tmp_path / "photos/a.png")
    assert fingerprint(tmp_path).difference_from(model) == "the model's file model.tflite"
    assert open_input(tmp_path / "photos", []).digest() != photos


def test_a_file_that_the_run_itself_writes_does_not_count(tmp_path):
    job = fingerprint(write_tree(tmp_path, {**PROJECT, "calls.txt": ""}))
    write_tree(tmp_path, {"calls.txt": "1"})
    run(tmp_path / "out.jsonl", [{"answer": 1}], job)
    write_tree(tmp_path, {"calls.txt": "2"})
    assert run(tmp_path / "out.jsonl", [{"answer": 1}], fingerprint(tmp_path)).rows == 1


def test_every_file_in_a_models_own_folder_counts(tmp_path):
    write_tree(tmp_path, {**PROJECT, "model/a.txt": ""})
    before = fingerprint(tmp_path, model_dir=str(tmp_path / "model"))
    write_tree(tmp_path, {"model/more/b.csv": ""})
    after = fingerprint(tmp_path, model_dir=str(tmp_path / "model"))
    assert after.difference_from(before) == "the model folder's file more/b.csv"
