"""The real Multi Model Server, which has an environment of its own: `make .venv-mms/.installed`."""

import tempfile
from contextlib import contextmanager
from pathlib import Path

import httpx

from support.servers import REPO, SUREHAND, running
from surehand.cli.ports import free_ports
from surehand.torchserve_files.archive import open_archive
from surehand.torchserve_files.generator.mms import mms_properties_text, registration_urls
from surehand.torchserve_files.generator.profiles import find_target
from surehand.torchserve_files.generator.snapshot import snapshot_model_of

MMS_PYTHON = REPO / ".venv-mms/bin/python"
# Multi Model Server's archiver overwrites torch-model-archiver, so packing uses the main .venv.
BASE_PYTHON = REPO / ".venv/bin/python"
BASE_SUREHAND = (BASE_PYTHON, *SUREHAND[1:])


@contextmanager
def stock_mms(archive, properties="", python=MMS_PYTHON, env=None, **registration):
    """Serves the archive on free ports, with the config and registration of `pack --server mms`.

    `properties` and `registration` override those. It yields once every worker has tried to load.
    """
    served, target = [snapshot_model_of(open_archive(archive))], find_target()
    (url,) = map(httpx.URL, registration_urls(served, target))
    inference, management = (f"http://127.0.0.1:{port}" for port in free_ports(2))
    text = mms_properties_text(served, target) + properties
    text += f"\ninference_address={inference}\nmanagement_address={management}\n"
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        Path(folder, "config.properties").write_text(text)
        command = [python, "-m", "mms.model_server", "--start", "--foreground"]
        command += ["--mms-config", "config.properties", "--model-store", archive.parent]
        own = {"TEMP": folder, "TMPDIR": folder, "SUREHAND_CALL_URL": inference}
        with running(command, folder, {**own, **(env or {})}) as server:
            server.name, server.url, server.management_url = served[0].name, inference, management
            server.v1_path = "/predictions/{}"  # It has no v1 route, but this takes the same body.
            server.wait_for(lambda: server.http.get(f"{management}/models"), "the front end")
            answer = server.http.post(f"{management}/models", params=url.params.merge(registration))
            assert answer.status_code == 200, answer.text + server.log[-4000:]
            yield server
