"""Each runtime and precision: what is made once, and how a worker starts from that."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Callable

import torch

from surehand.core.acceleration import int8
from surehand.core.acceleration.packed_linear import pack_linear_layers
from surehand.core.acceleration.side_by_side import SideBySide
from surehand.core.acceleration.unpadded import Layers
from surehand.core.errors import SetupError
from surehand.core.settings import Settings

Tensors = Sequence[torch.Tensor]
Run = Callable[..., Tensors]

_GRAPH, _INT8_LAYERS, _KERNELS = "model.onnx", "int8.pt", "kernels.bin"
_OPSET = 20  # The first with Gelu


def make(module: torch.nn.Module, example: Tensors, settings: Settings, folder: Path) -> None:
    """Export and quantise. The files suit any machine."""
    if settings.precision == "int8":
        factors = int8.balances(module, example)
        module = int8.balanced(module, factors)
    if settings.runtime == "onnx":
        _export(module, example, settings.precision, folder / _GRAPH)
    elif settings.precision == "int8":
        torch.save((int8.quantise_layers(module), factors), folder / _INT8_LAYERS)


def start(module: torch.nn.Module, settings: Settings, folder: Path) -> Run:
    if settings.runtime == "onnx":
        threads = torch.get_num_threads()
        shared = _session(folder / _GRAPH, threads)
        is_encoder = isinstance(getattr(module, "module", None), Layers)
        if is_encoder and settings.precision == "int8" and threads > 1:
            return SideBySide(shared, _session(folder / _GRAPH, 1), threads)
        return shared
    if settings.precision == "int8":
        return int8.with_int8_layers(module, *torch.load(folder / _INT8_LAYERS, weights_only=True))
    if settings.precision in ("bfloat16", "float16"):
        module = _Halved(module, getattr(torch, settings.precision))
    if (settings.runtime, settings.precision) == ("eager", "bfloat16"):
        pack_linear_layers(module)
    if settings.runtime == "eager":
        return module
    if (folder / _KERNELS).exists() and hasattr(torch.compiler, "load_cache_artifacts"):
        torch.compiler.load_cache_artifacts((folder / _KERNELS).read_bytes())
    return torch.compile(module, dynamic=True)


def keep_kernels(settings: Settings, folder: Path) -> None:
    """torch uses them again only on the same version of torch and kind of processor."""
    can_save = settings.runtime == "compile" and hasattr(torch.compiler, "save_cache_artifacts")
    if can_save and (saved := torch.compiler.save_cache_artifacts()):
        (folder / _KERNELS).write_bytes(saved[0])


class _Halved(torch.nn.Module):
    """A half-precision copy that takes and gives float32."""

    def __init__(self, module: torch.nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.twin, self.dtype = copy.deepcopy(module).to(dtype), dtype

    def forward(self, *tensors: torch.Tensor) -> Tensors:
        return _cast(self.twin(*_cast(tensors, self.dtype)), torch.float32)


def _cast(tensors: Tensors, dtype: torch.dtype) -> Tensors:
    return [each.to(dtype) if each.is_floating_point() else each for each in tensors]


def _export(module: Any, example: Tensors, precision: str, path: Path) -> None:
    if not find_spec("onnx"):
        raise SetupError('runtime onnx needs onnx, to export: install surehand\'s "onnx" extra.')
    names = [f"input_{index}" for index in range(len(example))]
    axes = {
        name: {axis: f"{name}_{axis}" for axis in range(tensor.ndim)}
        for name, tensor in zip(names, example)
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of what a trace may miss, which is checked afterwards.
        if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
            module = torch.jit.trace(module, tuple(example), check_trace=False)  # type: ignore[no-untyped-call]
        # The tracing exporter takes TorchScript too, and needs no further package.
        torch.onnx.export(
            module,
            tuple(example),
            str(path),
            input_names=names,
            dynamic_axes=axes,
            opset_version=_OPSET,
            dynamo=False,
        )
    if precision == "int8":
        import onnx

        from surehand.core.acceleration.onnx_int8 import quantise_graph

        model = onnx.load(path)
        quantise_graph(model)
        for file in path.parent.iterdir():  # Past 2 GB, each weight had a file of its own.
            file.unlink()
        onnx.save(model, path, save_as_external_data=True, location="weights.bin")


def _session(path: Path, threads: int) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # Its failures are raised too.
    # Between calls, the cores belong to the tokenizer and the server.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.enable_mem_pattern = False  # It would keep a plan for every shape of chunk.
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    # The exporter drops an input that nothing reads.
    places = {each.name: int(each.name.rpartition("_")[2]) for each in session.get_inputs()}

    def run(*tensors: torch.Tensor) -> Tensors:
        feed = {name: tensors[place].detach().numpy() for name, place in places.items()}
        return [torch.from_numpy(each) for each in session.run(None, feed)]

    return run
