"""With `preload_model=true`, each worker loads once and the parent process never does."""

import venv
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

from support.mms import BASE_PYTHON, BASE_SUREHAND, stock_mms
from support.probes import loads_in
from support.projects import write_tree
from support.servers import at_once, pack, plain_archive
from surehand.core.devices.resources import usable_cores

WITNESS = Path(__file__).with_name("witness.py")
PRELOAD = "preload_model=true"


def bare_python(folder, *more):
    """A Python that has Multi Model Server and no surehand."""
    venv.create(folder, symlinks=True)
    packages = next(folder.glob("lib/*/site-packages"))
    for name in ("mms", "psutil", *more):
        (packages / name).symlink_to(Path(find_spec(name).origin).parent)
    return folder / "bin/python"


def family(server):
    """The preloading parent process, and the process ids of its workers."""
    (java,) = psutil.Process(server.process.pid).children()
    (parent,) = (each for each in java.children() if "--preload-model" in each.cmdline())
    return parent, sorted(each.pid for each in parent.children() if each.cmdline())


def from_both(server):
    """An answer from each of two workers."""
    answers = {}

    def both_answered():
        answers.update({each["pid"]: each for (each,) in at_once(server.predict, [["a"]] * 4)})
        return len(answers) == 2

    server.wait_for(both_answered, "both workers")
    return list(answers.values())


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    out = tmp_path_factory.mktemp("out")
    return pack(WITNESS, out, "--no-trial", "--set", "workers=2", command=BASE_SUREHAND)


@pytest.fixture(scope="module")
def server(archive, two_gpus, tmp_path_factory):
    notes = tmp_path_factory.mktemp("notes")
    python, env = bare_python(notes / "venv", "yaml"), {"NOTES": str(notes), **two_gpus}
    with stock_mms(archive, PRELOAD, python, env, batch_size=1) as server:
        server.notes = notes
        yield server


def test_each_worker_imports_and_loads_once_as_it_starts_and_the_parent_does_neither(server):
    parent, workers = family(server)
    assert len(workers) == 2
    assert sorted(loads_in(server.notes)) == workers
    assert sorted(each["pid"] for each in from_both(server)) == workers
    assert sorted(loads_in(server.notes)) == workers
    assert sorted(map(int, (server.notes / "imports").read_text().split())) == workers
    assert parent.num_threads() == 1


def test_it_runs_on_the_archives_copy_of_surehand(server):
    assert "/models/" in server.predict(["a"])[0]["code"]


def test_sigterm_ends_a_process_that_the_model_forks(server):
    assert server.predict(["a"])[0]["pool_ends"]


def test_each_worker_takes_a_gpu_and_a_replacement_takes_the_free_one(server):
    assert {each["device"] for each in from_both(server)} == {"cuda:0", "cuda:1"}
    assert server.v1(["die"]).status_code == 500
    assert {each["device"] for each in from_both(server)} == {"cuda:0", "cuda:1"}
    assert len(loads_in(server.notes)) == 3


@pytest.mark.parametrize(
    ("workers", "own"), [(1, {}), (3, {}), (1, {"OMP_NUM_THREADS": "1"})], ids=str
)
def test_threads_follow_the_workers_that_run(archive, tmp_path, workers, own, monkeypatch):
    """The archive asks for two workers, and the server would hold each to one thread."""
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    env = {"NOTES": str(tmp_path), **own}
    with stock_mms(archive, PRELOAD, env=env, initial_workers=workers, batch_size=1) as server:
        threads = {answer["threads"] for (answer,) in at_once(server.predict, [["a"]] * 6)}
    assert threads == {1 if own else max(1, usable_cores() // workers)}


def test_as_reported_with_the_model_named_in_the_config(archive, tmp_path):
    named = f"{PRELOAD}\ndefault_workers_per_model=2\nload_models=early={archive.name}"
    with stock_mms(archive, named, env={"NOTES": str(tmp_path)}, initial_workers=0) as server:
        server.name = "early"
        assert sorted(each["pid"] for each in from_both(server)) == sorted(loads_in(tmp_path))


def test_a_missing_pyyaml_is_told_to_callers_and_in_the_log(archive, tmp_path):
    with stock_mms(archive, PRELOAD, bare_python(tmp_path)) as server:
        answer = server.v1(["a"])
        assert answer.status_code == 503
        assert "needs PyYAML. Install it" in answer.json()["error"]
        server.wait_for(lambda: "model cannot serve. Reading" in server.log, "the log")


def plain(handler, folder, *flags):
    return plain_archive(handler, folder / "store", *flags, python=BASE_PYTHON)


@pytest.mark.parametrize("glue", ["", "own handle"])
def test_an_archive_from_the_archiver_alone_loads_only_in_the_workers(tmp_path, glue):
    own_handle = (
        "\nwitness = Witness()\n"
        "def handle(data, context):\n"
        "    witness.initialize(context)\n"
        "    return data and witness.handle(data, context)\n"
    )
    files = {"w.py": WITNESS.read_text() + (glue and own_handle), "c.yaml": "minWorkers: 2"}
    write_tree(tmp_path, files)
    archive = plain(tmp_path / "w.py", tmp_path, "--config-file", tmp_path / "c.yaml")
    with stock_mms(archive, PRELOAD, env={"NOTES": str(tmp_path)}) as server:
        assert sorted(loads_in(tmp_path)) == family(server)[1] != []
        assert sorted(each["pid"] for each in from_both(server)) == sorted(loads_in(tmp_path))


def test_a_guarded_handler_loads_only_in_the_workers_each_with_a_gpu_id(tmp_path, two_gpus):
    archive, env = plain(WITNESS.with_name("classic.py"), tmp_path), {"NOTES": str(tmp_path)}
    with stock_mms(archive, PRELOAD, env={**env, **two_gpus}, initial_workers=2) as server:
        assert sorted(loads_in(tmp_path)) == family(server)[1] != []
        seen = set()
        server.wait_for(
            lambda: seen.add(server.v1([]).json()["gpu_id"]) or None in seen or len(seen) == 2,
            "both workers",
        )
        assert seen == {0, 1}


@pytest.mark.parametrize("properties", ["", PRELOAD])
def test_a_guarded_handler_never_serves_after_a_failed_load(tmp_path, properties):
    archive = plain(WITNESS.with_name("classic.py"), tmp_path)
    (tmp_path / "sabotage").touch()
    with stock_mms(archive, properties, env={"NOTES": str(tmp_path)}) as server:
        server.wait_for(lambda: "the weights have gone" in server.log, "the log")
        assert server.v1([]).status_code == 503
        (tmp_path / "sabotage").unlink()
        assert [server.v1([]).json()["pid"]] == loads_in(tmp_path)


def test_a_model_that_was_loaded_at_import_is_refused_with_the_setting_to_change(tmp_path):
    code = WITNESS.with_name("classic.py").read_text() + (
        "\nimport types\n"
        "Classic().initialize(types.SimpleNamespace(system_properties={'gpu_id': 0}))\n"
    )
    archive = plain(write_tree(tmp_path, {"early.py": code}) / "early.py", tmp_path)
    with stock_mms(archive, PRELOAD, env={"NOTES": str(tmp_path)}) as server:
        assert server.v1([]).status_code == 503
        server.wait_for(lambda: "set preload_model=false" in server.log, "the log")
