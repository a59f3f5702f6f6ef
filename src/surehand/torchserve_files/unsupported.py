"""The features that only TorchServe has. `check` reports them and `serve` refuses them."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from surehand.torchserve_files.archive import Archive
from surehand.torchserve_files.code import Module
from surehand.torchserve_files.location import Location, Node, SourceFile

_KEEP_ON_TORCHSERVE = "keep it on TorchServe"
_LLM_SERVERS = {"vllm_handler": "vLLM", "trt_llm_handler": "TensorRT-LLM"}
_SWITCHES = {
    "sequenceBatching": "sequence batching",
    "asyncCommunication": "asynchronous workers",
}


class Unsupported(NamedTuple):
    place: Location
    what: str
    """The feature, worded to follow "it needs"."""
    remedy: str


def unsupported_in(archive: Archive) -> Iterator[Unsupported]:
    runtime = archive.manifest.runtime
    if runtime and runtime.value == "LSP":
        remedy = f"pack the model with a Python handler, or {_KEEP_ON_TORCHSERVE}"
        yield Unsupported(runtime.place, "TorchServe's C++ runtime", remedy)
    handler = archive.manifest.field("handler")
    if handler and not archive.code.handler:
        yield from _llm_server(archive.handler_module, handler.place)
    yield from _in_yaml(archive.yaml.fields if archive.yaml else {})
    for module in archive.code.modules:
        yield from _in_code(module)


def is_workflow(path: Path) -> bool:
    return path.suffix.lower() == ".war" and path.is_file()


def workflows_in(store: Path) -> list[Path]:
    return sorted(filter(is_workflow, store.glob("[!.]*")))


def workflow(path: Path) -> Unsupported:
    remedy = f"serve the .mar files in it and chain them in the client, or {_KEEP_ON_TORCHSERVE}"
    return Unsupported(Location(SourceFile(str(path))), "TorchServe's workflows", remedy)


def _llm_server(module: str, place: Location) -> Iterator[Unsupported]:
    if server := _LLM_SERVERS.get(module.removeprefix("ts.torch_handler.")):
        yield Unsupported(
            place, f"the {server} handler", f"use {server}'s own server, or {_KEEP_ON_TORCHSERVE}"
        )


def _in_yaml(fields: dict[str, Node]) -> Iterator[Unsupported]:
    for key, what in _SWITCHES.items():
        if key in fields and fields[key].value is True:
            remedy = (
                f"take {key} out if the handler can answer a plain batch, or {_KEEP_ON_TORCHSERVE}"
            )
            yield Unsupported(fields[key].key, f"{what} ({key})", remedy)
    torchrun = fields["torchrun"].fields if "torchrun" in fields else {}
    counts = [fields.get("parallelLevel"), torchrun.get("nproc-per-node"), torchrun.get("nnodes")]
    asked = [node for node in counts if node and type(node.value) is int and node.value > 1]
    kind = fields.get("parallelType")
    if node := kind if kind and kind.value else next(iter(asked), None):
        what = f"a model that is split over GPUs, as by torchrun ({node.key.text})"
        remedy = f"take out the parallel keys if one worker can hold it, or {_KEEP_ON_TORCHSERVE}"
        yield Unsupported(node.key, what, remedy)


def _in_code(module: Module) -> Iterator[Unsupported]:
    for each in module.imports():
        for name in (each.module, *(f"{each.module}.{name}" for name in each.names)):
            if name.startswith("ts."):
                yield from _llm_server(name, each.place)
