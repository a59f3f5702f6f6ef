"""Each case is packed, moved away from its files, and served offline with empty caches."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from conformance.case import SavedModel
from conformance.cases import CASES, HERE
from support.huggingface_models import close_to
from support.servers import serve, surehand

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]
PACKED = [name for name in HERE if CASES[name].is_packed]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """One server for every archive, and each case's model and the result of packing it."""
    out, elsewhere = tmp_path_factory.mktemp("out"), tmp_path_factory.mktemp("elsewhere")
    models = {name: SavedModel(CASES[name], tmp_path_factory.mktemp(name)) for name in PACKED}

    def pack(name):
        return surehand("pack", models[name].folder, "--name", name, "--out", out)

    with ThreadPoolExecutor(2) as pool:
        results = dict(zip(PACKED, pool.map(pack, PACKED)))
    assert any(out.glob("model-store/*.mar")), results
    for model in models.values():
        shutil.rmtree(model.root)
    moved = shutil.move(out, elsewhere)
    caches = [name for name in os.environ if name.endswith(("_HOME", "_CACHE"))]
    env = {**dict.fromkeys(["HOME", *caches], str(elsewhere)), "HF_HUB_OFFLINE": "1"}
    with serve(moved, "--workers", "1", "--set", "device=cpu", env=env) as server:
        yield server, models, results


@pytest.mark.parametrize("name", PACKED)
def test_an_archive_gives_the_librarys_answers_elsewhere(store, name):
    server, models, results = store
    assert results[name].returncode == 0, results[name].stdout
    runtime = " in ONNX Runtime" if name == "t5" else ""
    assert f"Serving {name} at {server.url} ({CASES[name].handler}{runtime}," in server.log
    server.name, model = name, models[name]
    assert model.ask(server, list(model.case.items)) == close_to(model.answers)
