"""`--fix` holds back what would cause an error, and makes what only uncovers one."""

import pytest

from .samples import archive, brief, check, config, models, snapshot

FIRST_ONLY = "def handle(data, context):\n    return [data[0]]\n"


@pytest.fixture
def store(tmp_path):
    return archive(tmp_path / "store" / "m.mar", handler=FIRST_ONLY).parent


@pytest.mark.parametrize(
    ("text", "code"),
    [
        (models() + "batch_size=8", "first-request-only"),
        (models(batchsize=4), "first-request-only"),
        (models("other", batchSize=4), "first-request-only"),
        (models(batchSize=4).replace("\nmodels", "\nMODELS"), "first-request-only"),
        (
            models(batchSize=4).replace("\nmodels", "\nMODELS").replace("}}}", ",}}}"),
            "first-request-only",
        ),
        (models(batchsize="big"), "bad-value"),
        (models() + "GRPC_INFERENCE_PORT=8081", "port-clash"),
    ],
)
def test_a_fix_that_causes_an_error_is_held_back(tmp_path, store, text, code):
    path = config(tmp_path, text)
    for report in (check(path, store), check(path, store, fix=True)):
        assert not any(each.is_fixable for each in report.findings)
        assert any(f"by hand, since that causes {code}" in each.help for each in report.findings)
    assert path.read_text() == text


def test_the_harmless_fixes_beside_it_are_made(tmp_path, store):
    path = config(tmp_path, 'load_models=all\nbatch_size=8\nNUM_WORKERS=2\nTS_IO_RATIO="5"')
    assert brief(check(path, store, fix=True)) == ["warning ignored-key:2"]
    assert "batchSize" not in path.read_text()
    assert path.read_text().endswith("\nio_ratio=5")


def test_of_two_fixes_that_clash_only_one_is_made(tmp_path, store):
    path = config(tmp_path, "GRPC_INFERENCE_PORT=9000\nGRPC_MANAGEMENT_PORT=9000\n" + models())
    assert brief(check(path, store, fix=True)) == ["warning ignored-key:2"]


@pytest.mark.parametrize(
    "text",
    [
        models(batchSize=4).replace("}}}", ",}}}"),
        models(batchSize=4).replace("all", "m"),
        models(batchSize=4).replace("all", '"all"'),
        snapshot(batchSize=4, indent=2),
        snapshot(batchSize=4, count=0),
    ],
)
def test_a_fix_that_uncovers_an_error_is_made(tmp_path, store, text):
    report = check(config(tmp_path, text), store, fix=True)
    assert report.fixed
    assert [each.code for each in report.findings] == ["first-request-only"]


def test_a_stray_batch_size_reaches_a_handler_that_loops(tmp_path):
    store = archive(tmp_path / "store" / "m.mar").parent
    report = check(config(tmp_path, "load_models=all\nNUM_WORKERS=1\nbatch_size=6\n"), store, True)
    assert (report.findings, report.models[0].settings["batchSize"].value) == ([], 6)
