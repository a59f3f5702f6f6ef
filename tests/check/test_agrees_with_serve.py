"""`check` reads files as `serve` does, and its advice holds."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.projects import write_tree
from surehand.core.errors import SetupError
from surehand.repository.scanner import scanner_for
from surehand.torchserve_files.archive import open_for_serving

from .samples import LOOPS, ONE_WORKER, SUREHAND, archive, brief, check, config, models, snapshot

VARIABLES = {"FILE": "m.mar", "GONE": "gone.mar", "TWO": "2", "WORD": "many", "JSON": '{"x": {}}'}
LINES = (
    *("load_models=all", "load_models=$$FILE$$", "load_models=$$GONE$$", "load_models=M.MAR"),
    *("job_queue_size=$$TWO$$", "job_queue_size=$$WORD$$", "job_queue_size='$$TWO$$'"),
    *("jobQueueSize=$$TWO$$", "job_queue_size=5 # few", "batch_size=$$TWO$$", "NUM_WORKERS=2"),
    *("service_envelope=kfserving", "service_envelope='kserve'", "serviceEnvelope=json"),
    *("models=$$JSON$$", "batch_size=4", models("x"), snapshot(count=2), snapshot(file="$$FILE$$")),
)
configs = st.lists(st.sampled_from(LINES), min_size=1, max_size=4).map("\n".join)


@pytest.fixture(scope="module", params=[LOOPS, SUREHAND], ids=["classic", "surehand"])
def store(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("deployment") / "archives/m.mar"
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {**VARIABLES, "STORE": str(path.parent)}.items():
            patch.setenv(name, value)
        yield archive(path, handler=request.param).parent


@settings(max_examples=50)
@given(configs)
def test_check_finds_the_models_that_serve_does_or_else_an_error(store, text):
    path = config(store.parent, f"model_store=$$STORE$$\n{text}")
    report = check(path)
    try:
        scan = scanner_for(path, None, []).scan()
    except SetupError:
        scan = None
    if not scan or scan.failures:
        assert report.errors
    else:
        assert [model.name for model in report.models] == list(scan.versions)


@settings(max_examples=50)
@given(configs)
def test_fix_reaches_a_fixed_point_and_keeps_variables(store, text):
    path = config(store.parent, text)
    assert not any(each.is_fixable for each in check(path, store, fix=True).findings)
    once = path.read_text()
    assert (check(path, store, fix=True).fixed, path.read_text()) == ([], once)
    assert once.count("$$") == text.count("$$")


def test_fix_does_not_undo_the_advice_on_an_envelope(store):
    path = config(store.parent, "service_envelope=kfserving\n" + models())
    (finding,) = check(path, store).findings
    if "make it body" in finding.help:
        config(store.parent, "service_envelope=body\n" + models())
        assert check(path, store, fix=True).fixed == []
    else:
        assert (finding.help, finding.is_fixable) == ("remove service_envelope", True)


@pytest.mark.slow
def test_one_fix_moves_a_setting_to_every_model_of_a_large_store(tmp_path):
    for number in range(45):
        archive(tmp_path / f"model-store/m{number}.mar", yaml=ONE_WORKER)
    report = check(config(tmp_path, "load_models=all\nbatch_size=4"), fix=True)
    assert [model.settings["batchSize"].value for model in report.models] == [4] * 45


def test_a_folder_with_only_a_manifest_gets_the_true_cause(tmp_path):
    folder = archive(tmp_path / "m", handler=None)
    with pytest.raises(SetupError, match="holds only MAR-INF"):
        open_for_serving(folder)
    assert ["holds only MAR-INF" in each.message for each in check(folder).findings] == [True]


@pytest.mark.parametrize(
    ("handler", "yaml", "found"),
    [
        (SUREHAND, ONE_WORKER + "surehand: {}\nSurehand: {}", "error bad-value"),
        (SUREHAND, "maxWorkers: 1\nminWorkers: -1", "error bad-value:2"),
        (LOOPS, ONE_WORKER + "surehand: {timeout: soon}", "warning bad-value:3"),
    ],
    ids=["two sections", "workers", "classic"],
)
def test_yaml_that_serve_refuses_is_reported(tmp_path, handler, yaml, found):
    path = archive(tmp_path / "m.mar", handler=handler, yaml=yaml)
    with pytest.raises(SetupError):
        open_for_serving(path)
    assert any(each.startswith(found) for each in brief(check(path)))


def test_a_folders_config_may_end_in_yml(tmp_path):
    write_tree(tmp_path, {"model-config.yml": "surehand: {timeout: soon}"})
    assert brief(check(tmp_path)) == ["error bad-value:1"]


@pytest.mark.parametrize("text", [snapshot(), "load_models=m.mar"])
def test_an_archive_that_the_config_does_not_load_is_reported(tmp_path, text):
    for name in ("m.mar", "forgotten.mar"):
        archive(tmp_path / "model-store" / name, yaml=ONE_WORKER)
    for path in (config(tmp_path, text), tmp_path):
        report = check(path)
        assert brief(report) == ["warning unused-archive:1"]
        assert "forgotten.mar" in report.findings[0].message
