import pytest

from support.projects import ECHO, write_tree
from support.servers import pack

from .samples import LOOPS, SUREHAND, archive, brief, check, config

REPORTED = """\
inference_address=http://127.0.0.1:8080
default_workers_per_model=2
default_response_timeout_seconds=30
preload_model=True
load_models=m.mar
"""
GUARDED = "import surehand\n@surehand.guarded\nclass A: ...\n"


@pytest.mark.parametrize(
    ("handler", "found"), [(LOOPS, ["warning preload:4"]), (SUREHAND, []), (GUARDED, [])]
)
def test_preload_is_a_fault_unless_the_handler_loads_after_the_fork(tmp_path, handler, found):
    archive(tmp_path / "model-store/m.mar", handler=handler)
    archive(tmp_path / "model-store/not_loaded.mar")
    report = check(config(tmp_path, REPORTED))
    assert brief(report) == found
    assert not report.models
    assert "Multi Model Server" in report.notes[0]


def test_preload_is_a_fault_where_no_handler_can_be_seen_and_only_when_it_is_on(tmp_path):
    assert brief(check(config(tmp_path, REPORTED))) == ["warning preload:4"]
    assert brief(check(config(tmp_path, REPORTED.replace("True", "false")))) == []


def test_beside_a_key_that_only_torchserve_reads_preload_is_told_as_ignored(tmp_path):
    (finding,) = check(config(tmp_path, "metrics_mode=log\npreload_model=true\n")).findings
    assert (finding.code, finding.place.line) == ("ignored-key", 2)
    assert "Multi Model Server" in finding.help


def test_its_own_ignored_keys_and_open_management_are_found_and_fix_changes_nothing(tmp_path):
    text = "preload_model=false\nbatch_size=8\nJobQueueSize=5\nmanagement_address=http://0.0.0.0\n"
    report = check(path := config(tmp_path, text), fix=True)
    assert brief(report) == [
        *("warning ignored-key:2", "warning ignored-key:3", "error open-management:4")
    ]
    assert "registers" in report.findings[0].help
    assert report.findings[1].help == "write job_queue_size"
    assert path.read_text() == text


def test_what_pack_writes_for_it_has_no_faults(tmp_path):
    write_tree(tmp_path, {"code/echo.py": ECHO})
    pack(tmp_path / "code/echo.py", tmp_path / "out", "--server", "mms", "--no-trial")
    report = check(tmp_path / "out")
    assert (brief(report), report.models) == ([], [])
