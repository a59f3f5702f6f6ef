"""Archives in each format, and a config.properties under `--watch`, on the real servers."""

import pytest
from check.samples import archive
from kserve.protocol.grpc import grpc_predict_v2_pb2 as pb

from classic.stores import on_surehand
from support.probes import grpc_call
from support.projects import ECHO, write_tree
from support.servers import HOSTS, serve

NO_TORCH = {"torch.py": "class Tensor: ..."}


def says(word):
    return f"def handle(data, context):\n    return data and ['{word}' for _ in data]\n"


def files_in(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


@pytest.mark.parametrize("host", [HOSTS[0], pytest.param(HOSTS[1], marks=pytest.mark.slow)])
def test_surehands_own_handler_serves_from_a_tgz_and_a_folder(tmp_path, host):
    for file in ("packed.tar.gz", "loose"):
        archive(tmp_path / file, handler=ECHO)
    before = files_in(tmp_path)
    with serve(tmp_path, host=host) as server:
        for server.name in ("packed", "loose"):
            assert server.predict(["a"]) == ["a"]
    assert files_in(tmp_path) == before


@pytest.mark.slow
def test_an_archive_with_no_manifest_runs_the_configs_handler(tmp_path):
    archive(tmp_path / "old.mar", files={**NO_TORCH, "MAR-INF/MANIFEST.json": None})
    write_tree(tmp_path, {"config.properties": "default_service_handler=handler.py"})
    with on_surehand(tmp_path) as server:
        assert server.post("/predictions/old").text == "ok"


@pytest.mark.slow
def test_each_version_has_its_own_readiness(tmp_path):
    archive(tmp_path / "model-store/old.mar", "m", "1.0", handler="1 / 0", files=NO_TORCH)
    archive(tmp_path / "model-store/new.mar", "m", "2.0", handler=says("two"), files=NO_TORCH)
    write_tree(tmp_path, {"config.properties": "load_models=new.mar,old.mar"})

    def is_ready(version):
        request = pb.ModelReadyRequest(name="m", version=version)
        method = "/inference.GRPCInferenceService/ModelReady"
        over_grpc = grpc_call(server, method, request, pb.ModelReadyResponse.FromString).ready
        return over_grpc, server.get(f"/v2/models/m/versions/{version}/ready").status_code

    with on_surehand(tmp_path) as server:
        assert [is_ready("1"), is_ready("2.0")] == [(False, 503), (True, 200)]
        assert sorted(server.get("/v2/models/m/versions/2").json()["versions"]) == ["1.0", "2.0"]


@pytest.mark.slow
def test_a_watched_store_follows_its_config_and_its_unpacked_archives(tmp_path):
    store = tmp_path / "model-store"
    archive(store / "loose", "m", "1", handler=says("one"), files=NO_TORCH)
    archive(store / "next.tar.gz", "m", "2", handler=says("two"), files=NO_TORCH)
    write_tree(tmp_path, {"config.properties": "load_models=loose"})
    with on_surehand(tmp_path, "--watch") as server:

        def answers():
            return [server.post(f"/predictions/m{end}").text for end in ("", "/1", "/2")]

        assert answers()[:2] == ["one", "one"]
        write_tree(tmp_path, {"config.properties": "load_models=loose\nmodels={"})
        server.wait_for(lambda: "goes on as it is" in server.log, "the refusal")
        write_tree(tmp_path, {"config.properties": "load_models=next.tar.gz,loose"})
        server.wait_for(lambda: answers() == ["two", "one", "two"], "the new default")
        write_tree(store, {"loose/handler.py": says("uno")})
        server.wait_for(lambda: answers() == ["two", "uno", "two"], "the changed folder")
        write_tree(store, {"loose/handler.py": "raise ValueError"})
        server.wait_for(lambda: "of m/1 did not load" in server.log, "the failed load")
        assert "m/1 did not load, so the old one goes on" in server.log
        assert answers() == ["two", "uno", "two"]
    assert {path.name for path in (store / "loose").iterdir()} == {
        "MAR-INF",
        "handler.py",
        *NO_TORCH,
    }
