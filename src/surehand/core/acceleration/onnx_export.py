"""Exports a module to ONNX, and runs the exported graph.

A float32 graph is saved without its weights, and takes them from the loaded module. So it exports
quickly, and adds almost nothing to an archive.
"""

from __future__ import annotations

import json
import warnings
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from surehand.core.acceleration.onnx_sessions import CONTRIB, open_session, session_options
from surehand.core.errors import SetupError

Tensors = Sequence[torch.Tensor]
Run = Callable[..., Tensors]

_GRAPH, _WEIGHT_NAMES = "model.onnx", "weight-names.json"
_OPSET = 20  # This is the first opset that has Gelu.


def export(module: Any, example: Tensors, precision: str, folder: Path) -> None:
    if not find_spec("onnx"):
        raise SetupError('runtime onnx needs onnx, to export: install surehand\'s "onnx" extra.')
    import onnx

    path = folder / _GRAPH
    _trace(module, example, path, has_weights=precision == "int8")
    model = onnx.load(path)
    if precision == "int8":
        from surehand.core.acceleration.onnx_int8 import quantise_graph

        quantise_graph(model)
        for file in folder.iterdir():  # Above 2 GB, the exporter wrote a file for each weight.
            file.unlink()
        onnx.save(model, path, save_as_external_data=True, location="weights.bin")
    else:
        names = _declare_weights(model.graph, module.state_dict())
        _fuse_transposes(model, set(names))
        (folder / _WEIGHT_NAMES).write_text(json.dumps(names))
        onnx.save(model, path)


def _trace(module: Any, example: Tensors, path: Path, has_weights: bool) -> None:
    names = [f"input_{index}" for index in range(len(example))]
    axes = {
        name: {axis: f"{name}_{axis}" for axis in range(tensor.ndim)}
        for name, tensor in zip(names, example)
    }
    with warnings.catch_warnings():
        # The tracer warns about what it may miss, and the answers are checked afterwards.
        warnings.simplefilter("ignore")
        if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
            module = torch.jit.trace(module, tuple(example), check_trace=False)  # type: ignore[no-untyped-call]
        # The tracing exporter also takes TorchScript, and needs no further package.
        torch.onnx.export(
            module,
            tuple(example),
            str(path),
            input_names=names,
            dynamic_axes=axes,
            opset_version=_OPSET,
            dynamo=False,
            export_params=has_weights,
            do_constant_folding=has_weights,
        )


def _declare_weights(graph: Any, weights: dict[str, torch.Tensor]) -> list[str]:
    """Turn the inputs that stand for weights into constants. Return those that hold no data."""
    from onnx import TensorProto, numpy_helper

    names = []
    for each in [each for each in graph.input if each.name in weights]:
        graph.input.remove(each)
        weight = weights[each.name]
        if weight.dtype == torch.float32 and weight.ndim and weight.numel():
            stub = graph.initializer.add(name=each.name, data_type=TensorProto.FLOAT)
            stub.dims.extend(weight.shape)
            stub.data_location = TensorProto.EXTERNAL
            stub.external_data.add(key="location", value="memory")
            names.append(each.name)
        else:  # These may decide shapes, which ONNX Runtime works out before it has the weights.
            graph.initializer.append(numpy_helper.from_array(weight.numpy(), each.name))
    return names


def _fuse_transposes(model: Any, weights: set[str]) -> None:
    """Let products read a weight as torch stores it, so that no start has to transpose it."""
    from onnx import helper

    nodes = model.graph.node
    transposed = {
        node.output[0]: node.input[0]
        for node in nodes
        if node.op_type == "Transpose"
        and node.input[0] in weights
        and [list(each.ints) for each in node.attribute] == [[1, 0]]
    }
    for node in nodes:
        if node.op_type == "MatMul" and node.input[1] in transposed:
            node.op_type, node.domain = "FusedMatMul", CONTRIB
            node.input[1] = transposed[node.input[1]]
            node.attribute.append(helper.make_attribute("transB", 1))
    unread = transposed.keys() - {name for node in nodes for name in node.input}
    for node in [node for node in nodes if node.output[0] in unread]:
        nodes.remove(node)
    if all(each.domain != CONTRIB for each in model.opset_import):
        model.opset_import.append(helper.make_opsetid(CONTRIB, 1))


def open_graph(module: Any, folder: Path, threads: int) -> Run:
    import onnxruntime

    options = session_options(threads)
    if (folder / _WEIGHT_NAMES).exists():
        names, weights = json.loads((folder / _WEIGHT_NAMES).read_bytes()), module.state_dict()
        arrays = [weights[name].contiguous().numpy() for name in names]
        values = list(map(onnxruntime.OrtValue.ortvalue_from_numpy, arrays))
        options.add_external_initializers(names, values)  # The session copies them.
    session = open_session(folder / _GRAPH, options)
    # The exporter drops an input that nothing reads.
    positions = {each.name: int(each.name.rpartition("_")[2]) for each in session.get_inputs()}

    def run(*tensors: torch.Tensor) -> Tensors:
        feed = {name: tensors[place].detach().numpy() for name, place in positions.items()}
        return [torch.from_numpy(each) for each in session.run(None, feed)]

    return run
