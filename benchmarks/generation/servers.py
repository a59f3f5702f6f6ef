"""Each server's command, at the settings that docs/benchmarks.md explains."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Callable, NamedTuple

from benchmarks.against_commit import check_out
from benchmarks.compare.servers import PEER_CODE
from benchmarks.generation.callers import CALLERS, Completions, Predictions
from benchmarks.measuring import REPO
from support.servers import SUREHAND, running, serve
from surehand.cli.ports import free_ports
from surehand.core.devices.resources import usable_cores

RELEASE = "84f14d7"
LLAMA_CPP = REPO / ".venv-llama/bin"
NATIVE_KERNELS = REPO / ".venv-llama/native/libggml-cpu.so"
THREADS = int(os.environ.get("OMP_NUM_THREADS") or usable_cores())

Started = tuple[Any, Completions | Predictions]


@dataclass
class Files:
    """A model's folder, and where the files that are made from it are kept between runs."""

    model: Path
    is_decoder: bool
    cache: Path
    tuned: Path

    def gguf(self, precision: str) -> Path:
        from benchmarks.generation.gguf_file import write_float32

        file = self.cache / f"{self.model.name}-{precision}.gguf"
        if not file.exists():
            partial_file = file.with_suffix(".partial")
            if precision == "F32":
                write_float32(self.model, partial_file)
            else:
                command = [LLAMA_CPP / "llama-quantize", self.gguf("F32"), partial_file, precision]
                subprocess.run(command, check=True, capture_output=True)
            partial_file.replace(file)
        return file

    def tune(self, prompts: list[str], flags: Sequence[str]) -> None:
        samples = self.tuned.with_suffix(".jsonl")
        samples.write_text("".join(f"{json.dumps(prompt)}\n" for prompt in prompts))
        command = [*SUREHAND, "tune", self.model, "--samples", samples, "--out", self.tuned]
        subprocess.run([*command, "--force", "--set", "device=cpu", *flags], check=True)


@contextmanager
def _surehand(files: Files, flags: Sequence[Any], source: Path = REPO / "src") -> Iterator[Started]:
    # A server is paused while others are measured, which its watchdog would take for a hang.
    settings = ("device=cpu", "timeout=1h", "chunk_timeout=1h")
    flags = ["--name", "model", *(f"--set={each}" for each in settings), *flags]
    with serve(files.model, *flags, env={"PYTHONPATH": str(source)}) as server:
        if "Falling back" in server.log:
            raise RuntimeError(f"It does not run with the settings that it was given: {server.log}")
        parameters = {"return_full_text": False} if files.is_decoder else {}
        yield server, Predictions(server.url, parameters)


def _tuned(files: Files, flags: Sequence[str]) -> AbstractContextManager[Started]:
    return _surehand(files, ["--config", files.tuned, *flags])


@contextmanager
def _release(files: Files, flags: Sequence[str]) -> Iterator[Started]:
    with (
        tempfile.TemporaryDirectory() as folder,
        _surehand(files, flags, check_out(RELEASE, Path(folder))) as started,
    ):
        yield started


@contextmanager
def _peer(command: list[Any], preload: Path | None = None, **fields: Any) -> Iterator[Started]:
    [port] = free_ports(1)
    # The loader would only warn of a missing library, and the row would then be mislabelled.
    env = {"LD_PRELOAD": str(preload.resolve(strict=True))} if preload else {}
    with (
        tempfile.TemporaryDirectory() as folder,
        running([*command, "--port", port], folder, {"TMPDIR": folder, **env}) as server,
    ):
        server.url = f"http://127.0.0.1:{port}"
        server.wait_for(lambda: server.get("/health").is_success, "the server to be ready")
        yield server, Completions(server.url, fields)


def _transformers(files: Files, flags: Sequence[str]) -> AbstractContextManager[Started]:
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", files.model]
    command += ["--host", "127.0.0.1", "--device", "cpu", "--log-level", "warning"]
    # Unless it streams, it cuts as many tokens from an encoder-decoder's answer as the prompt has.
    return _peer([*command, *flags], model=str(files.model), stream=not files.is_decoder)


def _litserve(files: Files, flags: Sequence[str]) -> AbstractContextManager[Started]:
    return _peer([sys.executable, PEER_CODE / "generator_on_litserve.py", files.model, *flags])


def _llama(
    precision: str, kernels: Path | None, files: Files, flags: Sequence[str]
) -> AbstractContextManager[Started]:
    command = [LLAMA_CPP / "llama-server", "--model", files.gguf(precision), "--host", "127.0.0.1"]
    command += ["--threads", THREADS, "--parallel", CALLERS, "--ctx-size", CALLERS * 512]
    command += ["--no-cache-prompt", "--cache-ram", 0, "--offline", "--log-verbosity", 1]
    return _peer([*command, *flags], kernels)


class Entrant(NamedTuple):
    title: str
    start: Callable[[Files, Sequence[str]], AbstractContextManager[Started]]
    flags: str = ""
    peer_precision: str | None = None
    """None for surehand's own rows."""
    streams: bool = False
    """Whether it can stream to several callers at once."""
    is_serial: bool = False
    gguf: str | None = None


def _llama_entrant(title: str, gguf: str, kernels: Path | None, flags: str) -> Entrant:
    precision = "float32" if gguf == "F32" else "int8"
    return Entrant(title, partial(_llama, gguf, kernels), flags, precision, streams=True, gguf=gguf)


ENTRANTS = {
    "surehand": Entrant("surehand", _surehand, streams=True),
    "tuned": Entrant("surehand, tuned", _tuned, streams=True),
    "release": Entrant(f"surehand at `{RELEASE}`", _release),
    "transformers": Entrant(
        "transformers serve", _transformers, "--dtype float32", "float32", is_serial=True
    ),
    "transformers-batching": Entrant(
        "transformers serve, continuous batching",
        _transformers,
        # Only whole blocks are shared between prompts, and no prompt here fills one.
        "--dtype float32 --continuous-batching --cb-block-size 128 --cb-num-blocks 64",
        "float32",
        streams=True,
    ),
    "litserve": Entrant("LitServe", _litserve, "", "float32"),
    "litserve-int8": Entrant("LitServe, int8", _litserve, "--precision int8", "int8"),
    "llama-f32": _llama_entrant("llama.cpp, F32", "F32", NATIVE_KERNELS, "--kv-unified"),
    "llama-q8": _llama_entrant("llama.cpp, Q8_0", "Q8_0", NATIVE_KERNELS, "--kv-unified"),
    "llama-q8-stock": _llama_entrant("llama.cpp, Q8_0, without AVX", "Q8_0", None, "--kv-unified"),
}
