"""`surehand serve --server torchserve`: the real server, in a private folder."""

from __future__ import annotations

import http.client
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from surehand.adapters.record import Record
from surehand.adapters.torchserve_worker import CONFIG_OVERRIDE
from surehand.archive.building import build_archive
from surehand.archive.sources import Source
from surehand.cli.console import Progress, announce
from surehand.cli.ports import Address, address_of, free_ports
from surehand.cli.tokens import Tokens
from surehand.config.listeners import Listeners
from surehand.config.model_keys import model_config_text, with_torchserve_keys
from surehand.config.properties import properties_text
from surehand.config.store import ServedArchive
from surehand.devices.processes import adopt_orphans
from surehand.devices.selection import default_workers
from surehand.errors import SetupError
from surehand.model_config import FILE_NAME, ModelConfig
from surehand.settings import is_setting_variable

_POLL_SECONDS = 0.2
# It outlives this process, so that even after SIGKILL the pipe's end takes TorchServe's group down.
_REAPER = 'exec 3<&0 </dev/null; (read _ <&3; kill -9 0) & exec "$@" 3<&-'


def check_java() -> None:
    home = os.environ.get("JAVA_HOME")
    if home and not shutil.which(f"{home}/bin/java"):
        raise SetupError(
            f"TorchServe needs Java, and JAVA_HOME ({home}) has none: correct or unset it."
        )
    if not home and not shutil.which("java"):
        raise SetupError(
            "TorchServe needs Java 17: install it, or leave out --server to use KServe."
        )


def serve(source: Source, listener: socket.socket, grpc_port: int, scratch: Path) -> None:
    progress = Progress(source.name, "TorchServe")
    workers = source.config.settings.workers or default_workers(source.config.settings.device)
    config = with_torchserve_keys(source.config.with_settings({"workers": workers}))
    http = address_of(listener)
    management, metrics, any_grpc, grpc_management = free_ports(4)
    ports = Listeners(
        http.host, http.port, management, metrics, grpc_port or any_grpc, grpc_management
    )
    served = _stock_store(source, config, scratch / "model-store")
    (scratch / FILE_NAME).write_text(model_config_text(config))
    (scratch / "config.properties").write_text(properties_text([served], ports))
    listener.close()
    tokens = Tokens(scratch, management)
    with _torchserve(scratch) as process, suppress(KeyboardInterrupt):
        summary = _await_workers(process, tokens, source.name, scratch / "restarts.log", progress)
        grpc = Address(http.host, ports.grpc_inference)
        announce(
            source.name, http, grpc, workers, summary, tokens.header("inference"), tokens.advice()
        )
        process.wait()
        raise SetupError("TorchServe stopped by itself. Its last words are above.")


def _stock_store(source: Source, config: ModelConfig, store: Path) -> ServedArchive:
    store.mkdir()
    target = store / f"{source.name}.mar"
    if source.archive:
        target.symlink_to(source.archive.path)
        return ServedArchive(source.name, source.archive.version, target.name, config)
    # This archive only points at the files, so that no weights are copied.
    record = Record(str(source.handler.path), source.handler.class_name, str(source.model_dir))
    build_archive(target, "1.0", record, config, {})
    return ServedArchive(source.name, "1.0", target.name, config)


@contextmanager
def _torchserve(scratch: Path) -> Iterator[subprocess.Popen[bytes]]:
    # The settings are merged already, and TS_ variables would override the config written here.
    environment = {
        name: value
        for name, value in os.environ.items()
        if not is_setting_variable(name) and not name.startswith("TS_")
    }
    # The pid file and the workers' sockets go here, so a second server meets neither.
    environment.update(TEMP=str(scratch), TMPDIR=str(scratch), PYTHONUNBUFFERED="1")
    environment[CONFIG_OVERRIDE] = str(scratch / FILE_NAME)
    log_config = Path(__file__).with_name("log4j2.xml")
    command = [sys.executable, "-m", "ts.model_server", "--start", "--foreground", "--ncs"]
    command += ["--ts-config", "config.properties", "--log-config", str(log_config)]
    adopt_orphans()
    with subprocess.Popen(
        ["/bin/sh", "-c", _REAPER, "surehand", *command],
        cwd=scratch,
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            _end_group(process)


def _end_group(process: subprocess.Popen[bytes]) -> None:
    """TorchServe neither drains nor warns its workers on SIGTERM, so there is no gentler way."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    with suppress(ChildProcessError):
        while True:
            os.waitpid(-process.pid, 0)


def _await_workers(
    process: subprocess.Popen[bytes], tokens: Tokens, name: str, restarts: Path, progress: Progress
) -> dict[str, Any]:
    """TorchServe's /ping is 200 while workers load, so its management API is asked instead."""
    while process.poll() is None:
        if restarts.exists() and restarts.stat().st_size:
            raise SetupError("TorchServe's worker died while it loaded the model. See above.")
        workers = _describe(tokens, name).get("workers", [])
        if workers and all(worker["status"] == "READY" for worker in workers):
            return _verdict(tokens, name)
        progress.tick()
        time.sleep(_POLL_SECONDS)
    raise SetupError("TorchServe did not start. The cause is above.")


def _verdict(tokens: Tokens, name: str) -> dict[str, Any]:
    summary = _describe(tokens, f"{name}?customized=true").get("customizedMetadata")
    if not isinstance(summary, dict) or "loaded" not in summary:
        raise SetupError(f"{name} has no surehand handler. Subclass surehand.Handler.")
    if not summary["loaded"]:
        time.sleep(_POLL_SECONDS)  # The traceback is still on its way through TorchServe's log.
        raise SetupError(summary["error"])
    return summary


def _describe(tokens: Tokens, target: str) -> dict[str, Any]:
    connection = http.client.HTTPConnection("127.0.0.1", tokens.management_port, timeout=60)
    try:
        connection.request("GET", f"/models/{target}", headers=tokens.header("management"))
        response = connection.getresponse()
        return dict(json.loads(response.read())[0]) if response.status == 200 else {}
    except (OSError, http.client.HTTPException):
        return {}
    finally:
        connection.close()
