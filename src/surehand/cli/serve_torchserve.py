"""`surehand serve --server torchserve`: the real server, in a private folder."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from surehand.adapters.record import ArchiveMetadata
from surehand.adapters.torchserve import run_folder
from surehand.adapters.torchserve.run_folder import RunFolder
from surehand.cli.console import STOPPING, echo
from surehand.cli.ports import Address, address_of, free_ports
from surehand.cli.progress import StartupProgress
from surehand.cli.torchserve_client import ManagementClient
from surehand.core.devices.processes import (
    adopt_orphans,
    kill_group,
    kill_on_stdin_close,
    reap_group,
    reap_orphans,
)
from surehand.core.devices.selection import default_workers
from surehand.core.errors import SetupError, shorten
from surehand.core.settings import is_setting_variable
from surehand.packaging.archiver import build_archive
from surehand.repository.sources import ModelSource
from surehand.torchserve_files import defaults
from surehand.torchserve_files.generator.model_keys import model_config_text, with_torchserve_keys
from surehand.torchserve_files.generator.properties import Listeners, properties_text
from surehand.torchserve_files.generator.snapshot import SnapshotModel
from surehand.torchserve_files.unpacking import is_zip

_POLL_SECONDS = 0.2
_HANDOVER_SECONDS = 0.5  # Time for TorchServe to pass on a batch or its answers.
_OUTPUT_FILE = "output.log"  # TorchServe prints a fault in its config, instead of logging it.
# With a GPU, TorchServe's metric collector dies without nvgpu, which it does not depend on.
_NO_GPU_METRICS = "system_metrics_cmd=ts/metrics/metric_collector.py --gpu 0\n"
# TorchServe's launcher starts the workers with `sys.executable`, and has no flag to change that.
_LAUNCHER = "import sys, ts.model_server as ts; sys.executable = sys.argv.pop(1); ts.start()"


def check_java() -> None:
    import ts

    if not (Path(ts.__file__).parent / "frontend/model-server.jar").exists():
        raise SetupError(
            "TorchServe's model-server.jar is missing, as it is from surehand's container image. "
            "Leave out --server for the built-in server, or run: "
            f"pip install --force-reinstall --no-deps torchserve=={ts.__version__}"
        )
    home = os.environ.get("JAVA_HOME")
    if home and not shutil.which(f"{home}/bin/java"):
        raise SetupError(
            f"TorchServe needs Java, and JAVA_HOME ({home}) has none: correct or unset it."
        )
    if not home and not shutil.which("java"):
        raise SetupError(
            "TorchServe needs Java 17: install it, or leave out --server for the built-in server."
        )


def serve(
    sources: Sequence[ModelSource], listener: socket.socket, grpc_port: int, scratch: Path
) -> None:
    progress = StartupProgress([source.name for source in sources], "TorchServe")
    http = address_of(listener)
    management_port, metrics, any_grpc, grpc_management = free_ports(4)
    ports = Listeners(
        http.host, http.port, management_port, metrics, grpc_port or any_grpc, grpc_management
    )
    progress.addresses = (http, Address(http.host, ports.grpc_inference))
    run = RunFolder(scratch)
    run.url_file.write_text(f"http://{http.for_clients()}")
    served = {source.name: _add_to_store(source, run) for source in sources}
    properties = properties_text(list(served.values()), ports)
    properties += "" if find_spec("nvgpu") else _NO_GPU_METRICS
    (scratch / "config.properties").write_text(properties)
    listener.close()
    management = ManagementClient(scratch, management_port)
    with _torchserve(scratch) as process:
        try:
            while progress.loading:
                if process.poll() is not None:
                    raise _exit_error("did not start", scratch)
                progress.authorization = management.authorization("inference")
                progress.advice = (
                    f"Metrics are at http://127.0.0.1:{metrics}/metrics.\n{management.advice()}"
                )
                for name in list(progress.loading):
                    _report_if_finished(served[name], management, progress)
                progress.tick()
                time.sleep(_POLL_SECONDS)
            while process.poll() is None:
                reap_orphans([process.pid])
                time.sleep(_POLL_SECONDS)
            raise _exit_error("stopped by itself", scratch)
        except KeyboardInterrupt:
            if progress.serving:
                _drain([served[name] for name in progress.serving], management, run)


def _exit_error(what: str, scratch: Path) -> SetupError:
    output = (scratch / _OUTPUT_FILE).read_text(errors="replace")
    output = re.sub(r"(?m)^(Model server started|\S+-smi not available).*", "", output)
    cause = shorten(" ".join(output.split()), 1000)
    guess = "If it logged no cause, it was probably killed for lack of memory."
    return SetupError(f"TorchServe {what}. {cause or guess}")


def _add_to_store(source: ModelSource, run: RunFolder) -> SnapshotModel:
    if source.config.torchserve.get("continuousBatching") is True:
        # In that mode TorchServe repeats the question of `ask_worker` for ever, and serves nobody.
        raise SetupError(
            f"{source.name}: surehand serve cannot run TorchServe with continuousBatching. Remove "
            "that key, start TorchServe yourself, or use the built-in server, which needs no key."
        )
    workers = source.config.settings.workers or default_workers(source.config.settings.device)
    config = with_torchserve_keys(source.config.with_settings({"workers": workers}))
    run.config_file(source.name).write_text(model_config_text(config))
    target = run.path / "model-store" / f"{source.name}.mar"
    target.parent.mkdir(exist_ok=True)
    if source.archive:
        if is_zip(source.archive.path):
            target.symlink_to(source.archive.path.absolute())
        else:  # TorchServe would run an unpacked archive in place, and write to it.
            source.unpack()
            target = target.with_suffix("")
            target.symlink_to(source.root)
        return SnapshotModel(source.name, source.archive.version, target.name, config)
    # The archive only points at the files, so that no weights are copied.
    metadata = ArchiveMetadata(
        str(source.handler.path), source.handler.class_name, str(source.model_dir)
    )
    build_archive(target, defaults.MODEL_VERSION, metadata, config, {})
    return SnapshotModel(source.name, defaults.MODEL_VERSION, target.name, config)


@contextmanager
def _torchserve(scratch: Path) -> Iterator[subprocess.Popen[bytes]]:
    # The settings are merged already, and TS_ variables would override the config written here.
    environment = {
        name: value
        for name, value in os.environ.items()
        if not is_setting_variable(name) and not name.startswith("TS_")
    }
    # The pid file and the workers' sockets go here, so that two servers can run at once.
    environment.update(TEMP=str(scratch), TMPDIR=str(scratch), PYTHONUNBUFFERED="1")
    environment[run_folder.VARIABLE] = str(scratch)
    # The workers are killed, and cannot flush their spans. So they export them during the drain.
    environment.setdefault("OTEL_BSP_SCHEDULE_DELAY", str(round(1000 * _POLL_SECONDS)))
    log_config = Path(__file__).with_name("log4j2.xml")
    python = _number_gpus(environment, scratch)
    command = [sys.executable, "-c", _LAUNCHER, python, "--start", "--foreground", "--ncs"]
    command += ["--ts-config", "config.properties", "--log-config", str(log_config)]
    adopt_orphans()
    with (
        (scratch / _OUTPUT_FILE).open("wb") as output,
        subprocess.Popen(
            kill_on_stdin_close(command),
            cwd=scratch,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=output,
            start_new_session=True,
        ) as process,
    ):
        try:
            yield process
        finally:
            kill_group(process.pid)  # SIGTERM would gain nothing: TorchServe does not drain.
            process.wait()
            while not reap_group(process.pid):
                time.sleep(0.01)


def _number_gpus(environment: dict[str, str], scratch: Path) -> str:
    """Leave only numbers in CUDA_VISIBLE_DEVICES, and return the Python for the workers to run.

    The Java front end only counts the GPUs there, but exits on a UUID. The workers must keep the
    UUIDs, since a MIG device has no number.
    """
    visible = environment.get("CUDA_VISIBLE_DEVICES", "")
    if re.fullmatch(r"(-?[0-9]+,?)*", visible):
        return sys.executable
    environment["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(visible.count(",") + 1)))
    command = shlex.join(["env", f"CUDA_VISIBLE_DEVICES={visible}", sys.executable])
    script = scratch / "python"
    script.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    script.chmod(0o700)
    return str(script)


def _report_if_finished(
    archive: SnapshotModel, management: ManagementClient, progress: StartupProgress
) -> None:
    """Ask the management API how the load is going. /ping answers 200 even while workers load."""
    name, restarts = archive.name, management.folder / "restarts.log"
    threads = restarts.read_text(errors="replace") if restarts.exists() else ""
    if re.search(rf"^W-\d+-{re.escape(f'{name}_{archive.version}')}$", threads, re.MULTILINE):
        died = SetupError("TorchServe's worker died while it loaded the model. See above.")
        return progress.failed(name, died)
    workers = management.describe(name).get("workers", [])
    if not workers or any(worker["status"] != "READY" for worker in workers):
        return None
    summary = management.ask_worker(name, seconds=60)
    if "loaded" not in summary:
        foreign = SetupError(f"{name} has no surehand handler. Subclass surehand.Handler.")
        return progress.failed(name, foreign)
    if not summary["loaded"]:
        time.sleep(_POLL_SECONDS)  # The traceback is still on its way through TorchServe's log.
        return progress.failed(name, SetupError(summary["error"]))
    return progress.loaded(name, len(workers), summary)


def _drain(archives: Sequence[SnapshotModel], management: ManagementClient, run: RunFolder) -> None:
    """Wait for queued requests. TorchServe cannot close its port, so workers refuse later ones."""
    echo(STOPPING)
    management.renew_own_key()  # The key expires after an hour.
    for archive in archives:
        # The question waits in the same queue as the requests, and fails if that is full.
        give_up_at = time.monotonic() + archive.config.settings.timeout
        while (left := give_up_at - time.monotonic()) > 0 and management.describe(archive.name):
            if management.ask_worker(archive.name, left):
                break
            time.sleep(_POLL_SECONDS)
    time.sleep(_HANDOVER_SECONDS)
    run.close()
    time.sleep(_HANDOVER_SECONDS)
