"""A lone classic archive on surehand. These need no TorchServe, so they are quick."""

import pytest

from classic.stores import HANDLERS, NO_JAVA, ONE_WORKER, archive
from support.servers import SUREHAND, running, surehand
from surehand.cli.ports import free_ports


def test_ping_waits_for_a_worker_and_a_request_waits_for_no_batch(tmp_path):
    gate, [port] = tmp_path / "gate", free_ports(1)
    config = {**ONE_WORKER, "batchSize": 8, "maxBatchDelay": 3_600_000, "hold": str(gate)}
    archive(tmp_path, "moody", HANDLERS / "moody.py", config=config)
    command = [*SUREHAND, "serve", tmp_path / "moody.mar", "--port", port]
    with running(command, env=NO_JAVA) as server:
        server.url = f"http://127.0.0.1:{port}"
        server.wait_for(gate.with_suffix(".reached").exists, "initialize to begin")
        assert server.wait_for(lambda: server.get("/ping"), "the port").status_code == 503
        gate.touch()
        server.wait_for(lambda: server.get("/ping").status_code == 200, "a worker")
        assert server.get("/ping").json() == {"status": "Healthy"}
        response = server.post("/predictions/moody", json={"show": "batch_size"}, timeout=30)
        assert response.json()["batch_size"] == 1
        assert server.get("/models/moody").json()[0]["maxBatchDelay"] == 3_600_000


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        # TorchServe tries it again as a built-in name, and reports that this is missing.
        ("import absent_library\ndef handle(data, context): ...", "absent_library"),
        (
            "class Broken:\n"
            "    def initialize(self, context): open('weights' + '.bin')\n"
            "    def handle(self, data, context): ...",
            "No such file or directory: 'weights.bin'",
        ),
    ],
    ids=["import", "initialize"],
)
def test_a_load_error_ends_the_server_with_its_true_cause(tmp_path, code, cause):
    (tmp_path / "broken.py").write_text(code)
    archive(tmp_path, "broken", tmp_path / "broken.py", config=ONE_WORKER)
    result = surehand("serve", tmp_path / "broken.mar", "--port", 0, env=NO_JAVA)
    assert result.returncode != 0
    assert cause in result.stdout
    assert "broken.load failed" in result.stdout
    assert "ts.torch_handler.broken" not in result.stdout
