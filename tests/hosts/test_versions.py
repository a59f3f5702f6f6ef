"""Several models on one server, and new versions under `--watch`."""

import os
import signal
import zipfile
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from support.projects import assert_plain_error, write_tree
from support.servers import HOSTS, SUREHAND, running, serve, surehand
from support.versions import HANDLER, build, steady_traffic, version_of
from surehand.adapters.record import ArchiveMetadata
from surehand.cli.ports import free_ports


@pytest.mark.parametrize("host", [HOSTS[0], pytest.param(HOSTS[1], marks=pytest.mark.slow)])
def test_a_store_serves_every_archive_that_can_load(tmp_path, host):
    store = tmp_path / "store"
    build(store / "a.mar", "a", "VERSION = 'a9'", "9.0")
    build(store / "newer.mar", "a", "VERSION = 'a10'", "10.0")
    build(store / "b.mar", "b", "VERSION = 'b'")
    build(store / "broken.mar", "broken", "raise ValueError('bad weights')")
    build(store / "crash.mar", "crash", "import os; os._exit(1)")
    (store / "torn.mar").write_bytes(b"PK")
    with serve(store, host=host) as server:
        assert [version_of(server, name) for name in ("a", "b", "broken")] == ["a10", "b", 503]
        error = server.post("/predictions/broken", json=[0]).json()["error"]
        assert ("raised ValueError" in error, "bad weights" in error) == (True, False)
        for said in (
            "Leaving out torn.mar",
            "broken did not load",
            "crash did not load",
            "bad weights",
        ):
            assert said in server.log
        if host == "kserve":
            paths = ["health/live", "health/ready", "models/a/ready", "models/broken/ready"]
            assert [server.get(f"/v2/{path}").status_code for path in paths] == [200, 200, 200, 503]
            assert server.get("/v1/models").json()["models"] == ["a", "b", "broken", "crash"]


def test_a_store_in_which_nothing_loads_is_an_error(tmp_path):
    for name in "ab":
        build(tmp_path / "store" / f"{name}.mar", name, "raise ValueError")
    assert_plain_error(surehand("serve", tmp_path / "store", "--port", 0), "None of the models")


def test_a_changed_handler_takes_over_with_no_failed_request_and_a_bad_one_does_not(tmp_path):
    project = write_tree(tmp_path, {"handler.py": HANDLER, "helper.py": "VERSION = 1"})
    with serve(project, "--watch", "--name", "m") as server, steady_traffic(server):
        with ThreadPoolExecutor() as threads:
            old = psutil.Process(server.predict([0])[0][2])
            spanning = threads.submit(server.predict, [0] * 3200, gate=str(tmp_path / "go"))
            server.wait_for(lambda: server.metric("queue_items") > 3000, "the long request")
            (project / "helper.py").write_text("VERSION = 2")
            server.wait_for(lambda: version_of(server, "m") == 2, "the new version")
            assert not spanning.done()
            (tmp_path / "go").touch()
            assert {answer[1] for answer in spanning.result()} == {1}
        server.wait_for(lambda: not old.is_running(), "the old worker to end")
        for tries, (file, text) in enumerate(
            [
                ("helper.py", "raise ValueError('bad')"),
                ("handler.py", "def ("),
                ("helper.py", None),
            ],
            1,
        ):
            (project / file).write_text(text) if text else (project / file).unlink()
            server.wait_for(lambda n=tries: server.log.count("old one goes on") == n, "a refusal")
        os.kill(server.predict([0])[0][2], signal.SIGKILL)
        assert version_of(server, "m") == 2  # Its replacement has the code that it began with.
        mended = {"handler.py": HANDLER, "helper.py": "VERSION = 3"}
        write_tree(project, {**mended, "model-config.yaml": "surehand: {max_items: 2}"})
        server.wait_for(lambda: version_of(server, "m") == 3, "the mended version")
        assert server.v1([0] * 3).status_code == 413


def test_a_watched_store_takes_new_and_changed_archives(tmp_path):
    store, scratch = tmp_path / "store", tmp_path / "t"
    scratch.mkdir()
    build(store / "a.mar", "a", "VERSION = 1")
    with serve(store, "--watch", env={"TMPDIR": str(scratch)}) as server, steady_traffic(server):
        (store / "a.mar").write_bytes(b"half a copy")
        server.wait_for(lambda: "Leaving out a.mar" in server.log, "the refusal")
        with zipfile.ZipFile(tmp_path / "odd.zip", "w") as odd:
            odd.writestr("é", b"")
        (store / "odd.mar").write_bytes(
            (tmp_path / "odd.zip").read_bytes().replace(b"\xc3", b"\xff")
        )
        server.wait_for(lambda: "Leaving out odd.mar" in server.log, "the second refusal")
        build(store / "a.mar", "a", "VERSION = 2")
        build(store / "b.mar", "b", "VERSION = 'b'")
        server.wait_for(lambda: [version_of(server, n) for n in "ab"] == [2, "b"], "both")
        server.wait_for(
            lambda: len(list(scratch.glob("*/*/archive"))) == 2, "the old to be removed"
        )


@pytest.mark.slow
def test_a_watched_store_keeps_the_old_version_for_its_own_route_and_for_a_rollback(tmp_path):
    store = tmp_path / "store"
    build(store / "a.mar", "a", "VERSION = 1")
    with serve(store, "--watch") as server, steady_traffic(server):
        build(store / "a-2.mar", "a", "VERSION = 2", "2.0")
        server.wait_for(lambda: version_of(server, "a") == 2, "the new version")
        server.wait_for(lambda: not server.metric("workers_ready", model="a/1.0"), "the unloading")
        assert version_of(server, "a/1.0") == 1
        (store / "a-2.mar").unlink()
        server.wait_for(lambda: version_of(server, "a/2.0") == 404, "the rollback")
        assert version_of(server, "a") == 1


def test_a_load_that_hangs_keeps_neither_the_others_from_traffic_nor_its_successor(tmp_path):
    store, (port,) = tmp_path / "store", free_ports(1)
    build(store / "a.mar", "a", "VERSION = 1")
    build(store / "b.mar", "b", "import threading; threading.Event().wait()")
    flags = ["--port", port, "--watch", "--set", "chunk_timeout=1"]
    with running([*SUREHAND, "serve", store, *flags]) as server:
        server.url = f"http://127.0.0.1:{port}"
        server.wait_for(lambda: server.get("/v2/health/ready").is_success, "readiness")
        assert [version_of(server, name) for name in "ab"] == [1, 503]
        build(store / "b.mar", "b", "VERSION = 2")
        server.wait_for(lambda: "Press Ctrl-C" in server.log, "both to be announced")
        assert version_of(server, "b") == 2


def rewritten(source, target, changes, **how):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w", **how) as new:
        for name, content in {
            **{name: old.read(name) for name in old.namelist()},
            **changes,
        }.items():
            new.writestr(name, content)
    return target


@pytest.mark.parametrize(
    ("changes", "how", "said"),
    [
        ({"../../../escaped": b""}, {}, "outside its folder"),
        ({"/tmp/escaped": b""}, {}, "outside its folder"),
        (
            {"surehand.json": ArchiveMetadata("../h.py", None, "model").to_json()},
            {},
            "outside itself",
        ),
        (
            {"surehand.json": ArchiveMetadata("model/h.py", None, "/").to_json()},
            {},
            "outside itself",
        ),
        ({"model/h.py/inner": b""}, {}, "Cannot unpack"),
        ({}, {"compression": zipfile.ZIP_BZIP2}, "more than deflate"),
    ],
)
def test_an_archive_stays_in_its_folder(tmp_path, changes, how, said):
    build(tmp_path / "good.mar", "a", "VERSION = 1")
    archive = rewritten(tmp_path / "good.mar", tmp_path / "bad.mar", changes, **how)
    assert_plain_error(surehand("serve", archive, "--port", 0), said)


def test_an_archive_cannot_unpack_without_bound(tmp_path):
    build(tmp_path / "bomb.mar", "a", "VERSION = 1")
    with zipfile.ZipFile(tmp_path / "bomb.mar", "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("zeros", bytes(10_000_000))
        archive.filelist += archive.filelist[-1:] * 200  # Members may share their bytes.
    capped = ["sh", "-c", 'ulimit -f 4000; ulimit -t 20; exec "$@"', "sh", *SUREHAND]
    result = surehand("serve", tmp_path / "bomb.mar", "--port", 0, command=capped)
    assert_plain_error(result, "over 100 times its size")
