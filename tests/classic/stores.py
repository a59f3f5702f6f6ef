"""Classic archives, packed by TorchServe's own archiver, and the two servers that run them."""

import json
import re
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from support.servers import Server, serve, stock_torchserve, surehand

HANDLERS = Path(__file__).with_name("handlers")
MAX_BYTES = 200_000
TIMEOUT = 3
BATCH = 4
QUEUE = 8
ONE_WORKER = {"minWorkers": 1, "maxWorkers": 1}
NO_JAVA = {"PATH": "", "JAVA_HOME": ""}
# TorchServe's function that sends a piece imports torch, and then surehand's worker uses it too.
SMALL_TORCH = """\
from contextlib import nullcontext as inference_mode
from types import SimpleNamespace
class Tensor: ...
is_grad_enabled = set_grad_enabled = bool
cuda = SimpleNamespace(is_initialized=bool)
"""


def archive(store, name, handler, *flags, version="1.0", config=None, extra=(), torch=False):
    """Pack one archive. `handler` is a path, or a built-in name."""
    store.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        scratch, extra = Path(scratch), list(extra)
        if not torch:
            # A worker of TorchServe's imports torch for one class, which takes most of its start.
            (scratch / "torch.py").write_text(SMALL_TORCH)
            extra.append(scratch / "torch.py")
        if config:
            (scratch / "model-config.yaml").write_text(json.dumps(config))
            flags += ("--config-file", scratch / "model-config.yaml")
        if extra:
            flags += ("--extra-files", ",".join(map(str, extra)))
        (scratch / "tmp").mkdir()
        result = surehand(
            *("--model-name", name, "--version", version, "--handler", handler),
            *("--export-path", store, *flags),
            command=[sys.executable, "-c", _ARCHIVER],
            env={"TMPDIR": str(scratch / "tmp")},
        )
    assert result.returncode == 0, result.stdout


# What the torch-model-archiver command runs. An environment laid over another lacks the script.
_ARCHIVER = "from model_archiver.model_packaging import generate_model_archive as run; run()"


def save_network(folder):
    """One network as TorchScript and as a state dict, and the names of its classes."""
    import torch

    from classic.handlers.network import Network

    network = Network()
    weights = {"layer.weight": [[1, 2, 3], [0.5, -1, 0]], "layer.bias": [0.25, -4]}
    network.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
    torch.jit.trace(network, torch.zeros(1, 3)).save(folder / "scripted.pt")
    torch.save(network.state_dict(), folder / "weights.pth")
    (folder / "index_to_name.json").write_text('{"0": "cat", "1": "dog"}')


def main_store(folder, network):
    """Every kind of archive in `folder`/model-store. Gives the text of its config.properties."""
    store, labels = folder / "model-store", [network / "index_to_name.json"]
    config = {**ONE_WORKER, "batchSize": 2, "maxBatchDelay": 1, "own": {"key": [1, "zwei"]}}
    archive(store, "echo", HANDLERS / "echo.py", config=config)
    scripted = ("--serialized-file", network / "scripted.pt", "--archive-format", "zip-store")
    archive(store, "scripted", HANDLERS / "scripted.py", *scripted, extra=labels, torch=True)
    eager = ("--serialized-file", network / "weights.pth", "--archive-format", "tgz")
    eager += ("--model-file", HANDLERS / "network.py")
    archive(store, "eager", HANDLERS / "scripted.py", *eager, extra=labels, torch=True)
    greeter, package = HANDLERS / "greeter:answer", [HANDLERS / "lib"]
    archive(store, "greeter", greeter, version="2.0", extra=package)
    (store / "greeter.mar").rename(store / "greeter-2.mar")
    archive(store, "greeter", greeter, "--archive-format", "no-archive", extra=package)
    config = {**ONE_WORKER, "responseTimeout": TIMEOUT}
    archive(store, "moody", HANDLERS / "moody.py", config=config)
    config = {**config, "batchSize": 2, "maxBatchDelay": 100}
    archive(store, "impatient", HANDLERS / "moody.py", config=config)
    config = {**ONE_WORKER, "batchSize": BATCH, "maxBatchDelay": 100, "jobQueueSize": QUEUE}
    archive(store, "batcher", HANDLERS / "moody.py", config=config)
    config = {**ONE_WORKER, "batchSize": BATCH, "maxBatchDelay": 20, "responseTimeout": TIMEOUT}
    archive(store, "streamer", HANDLERS / "streamer.py", config=config)
    config, extra = {**config, "continuousBatching": True}, [HANDLERS / "streamer.py"]
    archive(store, "stepping", HANDLERS / "stepping.py", config=config, extra=extra)
    archive(store, "metered", HANDLERS / "metered.py")
    archive(store, "unlisted", HANDLERS / "echo.py")
    models = {"scripted": {"1.0": {**ONE_WORKER, "batchSize": 4, "maxBatchDelay": 1}}}
    return (
        "load_models=echo.mar,scripted.mar,eager.tar.gz,greeter,greeter-2.mar,"
        "hello=greeter-2.mar,moody.mar,impatient.mar,batcher.mar,"
        "streamer.mar,stepping.mar,metered.mar\n"
        f"models={json.dumps(models)}\ndefault_workers_per_model=1\n"
        f"max_request_size={MAX_BYTES}\nmax_response_size={MAX_BYTES}\n"
        f"metrics_mode=prometheus\nmetrics_config={HANDLERS / 'metrics.yaml'}\n"
    )


class Pair(NamedTuple):
    torchserve: Server
    surehand: Server


@contextmanager
def on_surehand(source, *flags, **env):
    with serve(source, *flags, env={**NO_JAVA, **env}) as server:
        management = re.search(r"The management API is at (\S+)/models", server.log)
        server.management_url = management[1] if management else server.url
        server.metrics_url = server.metrics_url or f"{server.url}/metrics"
        yield server


def wait_for_workers(server):
    """Until every worker of every model is ready, as its /models routes tell."""

    def workers():
        for model in server.http.get(f"{server.management_url}/models").json()["models"]:
            url = f"{server.management_url}/models/{model['modelName']}/all"
            for version in server.http.get(url).json():
                yield from version["workers"] or [{"status": "NONE"}]

    server.wait_for(lambda: all(each["status"] == "READY" for each in workers()), "the workers")


@contextmanager
def on_torchserve(store, properties, last):
    """`last` is the model that it registers last."""
    with stock_torchserve(store, last, properties) as server:
        wait_for_workers(server)
        yield server


@contextmanager
def on_both(folder, properties, last, *flags):
    """The store in `folder`, laid out as KServe has it, on both servers."""
    (folder / "config").mkdir(exist_ok=True)
    (folder / "config/config.properties").write_text(properties)
    servers = [
        on_torchserve(folder / "model-store", properties, last),
        on_surehand(folder, *flags),
    ]
    with ExitStack() as stack:
        with ThreadPoolExecutor() as pool:
            starts = [pool.submit(stack.enter_context, server) for server in servers]
        yield Pair(*(start.result() for start in starts))
