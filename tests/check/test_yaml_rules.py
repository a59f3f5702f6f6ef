import pytest

from support.projects import write_tree
from support.servers import REPO

from .samples import ONE_WORKER, SUREHAND, archive, brief, check, values


def loose(folder, text):
    return write_tree(folder, {"model-config.yaml": text}) / "model-config.yaml"


@pytest.mark.parametrize(
    ("text", "found", "fixed"),
    [
        ("\ufeff---\r\nbatchSize: 8  # why\r\ndeviceType: GPU\r\ndeviceIds: [0]\r\n", [], None),
        ("base: &b {batchSize: 2}\n<<: *b\nbatchSize: 3\ntimeout: 5\npt2: {a: {b: 1}}", [], None),
        ("minWorkers: 2\nsurehand:\n  timeout: 2min\n", [], None),
        ("", ["error empty-yaml"], None),
        ("# all to come\n---\n", ["error empty-yaml"], None),
        ("batchSize:8", ["error syntax:1"], None),
        ("on: 1", ["error syntax:1"], None),
        ("a: 1\nhandler:\n\tb: 2", ["error syntax:3"], None),
        ("a: !!python/object/apply:os.getpid []", ["error syntax:1"], None),
        ('a: 1\nbatchSize: "8" # why', ["error bad-value:2"], "a: 1\nbatchSize: 8 # why"),
        ("useVenv: 'true'", ["error bad-value:1"], "useVenv: true"),
        ("batchSize: 8.0\nuseVenv: 1", ["error bad-value:1", "error bad-value:2"], None),
        ("deviceType: cuda\ndeviceIds: 0", ["error bad-value:1", "error bad-value:2"], None),
        ("batchSize:\n", ["warning bad-value:1"], None),
        (
            "torchrun:\n  nnodes: x\n  nproc: 2",
            ["error bad-value:2", "warning ignored-key:3"],
            None,
        ),
        ("batch_size: 8 # \xe9", ["warning ignored-key:1"], "batchSize: 8 # \xe9"),
        ("batch_size: 8\nbatchSize: 2", ["warning ignored-key:1"], None),
        ("responseTimout: 8", ["warning ignored-key:1"], None),
        ("default_workers_per_model: 1", ["warning ignored-key:1"], None),
        ("batchSize: 1\nbatchSize: 2", ["warning overridden:1"], None),
        ("minWorkers: 2\r\n", ["warning worker-count:1"], "minWorkers: 2\r\nmaxWorkers: 2\r\n"),
        ("minWorkers: 2\nmaxWorkers: 1", ["warning worker-count:2"], None),
        ("surehand:\n  wrokers: 2\n  timeout: x", ["error bad-value:2", "error bad-value:3"], None),
        ("surehand: {}\ntimeout: 5", ["error bad-value:2"], None),
        ("surehnad: {}", ["error bad-value:1"], None),
    ],
)
def test_a_loose_file(tmp_path, text, found, fixed):
    path = loose(tmp_path, text)
    assert brief(check(path)) == found
    assert brief(check(path, fix=True)) == ([] if fixed else found)
    assert path.read_bytes() == (fixed or text).encode()


def test_a_key_that_the_handler_reads_is_left_alone(tmp_path):
    (tmp_path / "h.py").write_text('size = context.model_yaml_config["batch_size"]')
    assert brief(check(loose(tmp_path, "batch_size: 8"))) == []


def test_in_an_archive_it_is_reported_and_never_changed(tmp_path):
    path = archive(
        tmp_path / "m.mar", yaml=ONE_WORKER + "batchSize: '8'\nthreads: 2", handler=SUREHAND
    )
    before = path.read_bytes()
    report = check(path, fix=True)
    assert brief(report) == ["error bad-value:3", "error bad-value:4"]
    assert report.findings[0].place.source.name == f"{path}/model-config.yaml"
    assert path.read_bytes() == before


def test_surehands_settings_are_shown_as_pack_would_pack_them(tmp_path):
    [model] = check(loose(tmp_path, "surehand: {workers: 3}\nbatchSize: 2")).models
    assert (values(model)["minWorkers"], values(model)["batchSize"]) == (3, 2)


def test_the_projects_own_files_are_clean(tmp_path):
    scaffolded = REPO / "src/surehand/cli/template/model-config.yaml.txt"
    assert brief(check(loose(tmp_path, scaffolded.read_text()))) == []
    templates = sorted(REPO.glob("config/*/*.*[sl]"))
    assert len(templates) >= 10
    for each in templates:  # Their store is the user's to fill.
        found = [finding.message for finding in check(each).findings]
        assert [text for text in found if not text.startswith("there is no folder")] == []
