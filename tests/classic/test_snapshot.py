"""A config of another kind: a snapshot, with two workers and bodies left undecoded."""

import json

import pytest

from classic.answers import assert_same, send
from classic.calls import CALLS, as_json, get
from classic.stores import HANDLERS, archive, on_both

pytestmark = pytest.mark.slow

SNAPSHOT_CALLS = {
    **{name: CALLS[name] for name in CALLS if name.startswith(("body: json", "body: text"))},
    "file": CALLS["body: multipart json file"],
    "context": CALLS["context"],
    "list": get("/models", management=True),
    "the manifest's name": as_json("/predictions/packed", 1),
}


@pytest.fixture(scope="module")
def restored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("snapshot")
    # The snapshot overrules these.
    config = {"minWorkers": 1, "maxWorkers": 1, "batchSize": 2, "responseTimeout": 7}
    archive(folder / "model-store", "packed", HANDLERS / "echo.py", config=config)
    entry = {"defaultVersion": True, "marName": "packed.mar", "minWorkers": 2, "maxWorkers": 2}
    entry.update(batchSize=3, maxBatchDelay=1, responseTimeout=30)
    snapshot = {"name": "startup.cfg", "modelCount": 1, "models": {"echo": {"1.0": entry}}}
    properties = (
        f"model_snapshot={json.dumps(snapshot)}\njob_queue_size=10\n"
        "decode_input_request=false\nlimit_max_image_pixels=false\n"
    )
    with on_both(folder, properties, last="echo") as servers:
        yield servers


@pytest.mark.parametrize("name", SNAPSHOT_CALLS)
def test_a_request_gets_the_same_answer(restored, name):
    assert_same(restored, SNAPSHOT_CALLS[name])


def test_only_surehand_counts_a_snapshots_model_as_loaded_at_the_start(restored):
    call = get("/models/echo", management=True)
    theirs, ours = (json.loads(send(server, call).body)[0] for server in restored)
    assert (theirs.pop("loadedAtStartup"), ours.pop("loadedAtStartup")) == (False, True)
    assert len(theirs.pop("workers")) == len(ours.pop("workers")) == 2
    assert ours == theirs
    assert [send(server, as_json("/invocations", 1)).status for server in restored] == [400, 200]
