"""Builds an ONNX graph straight from a network's layers, which is far quicker than an export."""

from __future__ import annotations

import os
from typing import Any

import numpy as np
import torch
from onnx import TensorProto, helper, numpy_helper

from surehand.core.acceleration.decoder_kernels import quantise_rotated, rotated, rotation_for
from surehand.core.acceleration.int8 import INPUT_ZERO_POINT, MAX_INPUT
from surehand.core.acceleration.onnx_sessions import CONTRIB, open_session, session_options

_OPSET, _IR_VERSION = 20, 9
_BLOCK_ROWS = 1024  # Weights are quantised in blocks, to keep the temporary copies small.
_ACTIVATIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "relu": ("Relu", {}),
    "gelu": ("Gelu", {}),
    "gelu_new": ("FastGelu", {"domain": CONTRIB}),
    "silu": ("QuickGelu", {"domain": CONTRIB, "alpha": 1.0}),
}


class Graph:
    """Its methods take and return the names of tensors, which have a row for each token."""

    def __init__(self, is_int8: bool) -> None:
        self._is_int8 = is_int8
        self._nodes: list[Any] = []
        self._inputs: dict[str, Any] = {}
        self._constants: list[Any] = []
        self._weights: dict[str, Any] = {}
        self._quantised: dict[str, tuple[str, str]] = {}

    def input(self, name: str, dtype: Any = np.float32) -> str:
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self._inputs[name] = helper.make_tensor_value_info(name, kind, None)
        return name

    def constant(self, value: Any) -> str:
        array = value.detach().numpy() if torch.is_tensor(value) else np.asarray(value)
        self._constants.append(numpy_helper.from_array(array, f"constant{len(self._constants)}"))
        return str(self._constants[-1].name)

    def add(self, operator: str, *inputs: str, more_outputs: Any = (), **attributes: Any) -> str:
        name = f"node{len(self._nodes)}"
        self._nodes.append(helper.make_node(operator, inputs, [name, *more_outputs], **attributes))
        return name

    def reshape(self, rows: str, *shape: int) -> str:
        return self.add("Reshape", rows, self.constant(shape))

    def rms_norm(self, rows: str, norm: Any) -> str:
        scale, epsilon = self.constant(norm.weight), float(norm.variance_epsilon)
        return self.add("SimplifiedLayerNormalization", rows, scale, epsilon=epsilon)

    def activate(self, rows: str, name: str) -> str:
        if name not in _ACTIVATIONS:
            raise NotImplementedError(f"its activation is {name}")
        operator, attributes = _ACTIVATIONS[name]
        return self.add(operator, rows, **attributes)

    def linear(self, rows: str, *layers: Any, plus: str = "") -> str:
        """Return the layers' outputs side by side, from a single product, added to any `plus`."""
        weights = [each.weight.detach() for each in layers]
        weight = torch.cat(weights) if len(layers) > 1 else weights[0]
        addends = [plus] if plus else []
        if any(each.bias is not None for each in layers):
            addends.append(self.constant(torch.cat([each.bias for each in layers])))
        if self._is_int8:
            result = self._int8_product(rows, *quantise_rotated(weight))
        else:
            result = self.add("Gemm", rows, self._weight(weight), *addends[:1], transB=1)
            del addends[:1]
        for addend in addends:
            result = self.add("Add", result, addend)
        return result

    def upper_bounds(self, rows: str, weight: torch.Tensor, smoothing: torch.Tensor) -> str:
        """Return an upper bound of each output: the int8 product plus its largest possible error.

        Dividing the inputs by `smoothing`, and multiplying the weights, keeps the product.
        """
        blocks = (each * smoothing for each in torch.split(weight, _BLOCK_ROWS))
        integers, scales, errors = map(torch.cat, zip(*map(_quantise_with_errors, blocks)))
        rows = self.add("Div", rows, self.constant(smoothing))
        product = self._int8_product(rows, integers, scales)
        norms = self.add("ReduceL2", rows, self.constant([1]))
        _, peaks = self._quantised[rows]
        sizes = self.add("Concat", norms, peaks, axis=1)
        return self.add("Gemm", sizes, self.constant(errors.T.contiguous()), product)

    def session(self, output: str) -> Any:
        """Return a session whose first output is `output`. The others are every `more_outputs`."""
        import onnxruntime

        names = [output, *(name for node in self._nodes for name in node.output[1:])]
        outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names]
        inputs = list(self._inputs.values())
        graph = helper.make_graph(self._nodes, "surehand", inputs, outputs, self._constants)
        opsets = [helper.make_opsetid("", _OPSET), helper.make_opsetid(CONTRIB, 1)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
        # For steps of one token, ONNX Runtime's flash attention is slower than its plain one.
        # There is no such option for one session, so this holds for the whole process.
        os.environ.setdefault("ORT_GQA_DISABLE_FLASH_ATTENTION", "1")
        options = session_options(torch.get_num_threads())
        # The operators are fused already, and searching for more would slow the load.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        values = list(map(onnxruntime.OrtValue.ortvalue_from_numpy, self._weights.values()))
        options.add_external_initializers(list(self._weights), values)
        return open_session(model.SerializeToString(), options)

    def _weight(self, tensor: torch.Tensor) -> str:
        """Weights stay outside the graph, which cannot hold over 2 GB. The session copies them."""
        name, array = f"weight{len(self._weights)}", tensor.contiguous().numpy()
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        stub = TensorProto(name=name, data_type=kind, dims=array.shape, data_location="EXTERNAL")
        stub.external_data.add(key="location", value="memory")
        self._constants.append(stub)
        self._weights[name] = array
        return name

    def _int8_product(self, rows: str, integers: torch.Tensor, scales: torch.Tensor) -> str:
        """This is the arithmetic of `decoder_kernels.int8_kernel`."""
        if rows not in self._quantised:
            self._quantised[rows] = self._quantise(rows, integers.shape[1])
        inputs, peaks = self._quantised[rows]
        factors = self._weight(integers.T), peaks, self.constant(scales / MAX_INPUT), self._zero()
        return self.add("MatMulIntegerToFloat", inputs, *factors, domain=CONTRIB)

    def _quantise(self, rows: str, width: int) -> tuple[str, str]:
        rotation = rotation_for(width)
        blocks = self.reshape(rows, -1, len(rotation))
        rows = self.reshape(self.add("MatMul", blocks, self.constant(rotation)), -1, width)
        peaks = self.add("ReduceMax", self.add("Abs", rows), self.constant([1]))
        # A row of zeros becomes arbitrary integers, and its peak turns their product back to zero.
        scaled = self.add("Mul", rows, self.add("Reciprocal", peaks))  # Div is far slower.
        step = self.constant(np.float32(1 / MAX_INPUT))
        return self.add("QuantizeLinear", scaled, step, self._zero()), peaks

    def _zero(self) -> str:
        return self.constant(np.uint8(INPUT_ZERO_POINT))


def _quantise_with_errors(weight: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Return integers, scales, and two columns that bound each output's error.

    The error from rounding the weights is at most the first column times the input's L2 norm. The
    error from rounding the input is at most the second column times the rotated input's largest
    magnitude, since each of its numbers moves by at most half a quantisation step.
    """
    integers, scales = quantise_rotated(weight)
    rounded = integers * scales[:, None]
    errors = (rotated(weight) - rounded).norm(dim=1), rounded.abs().sum(1) / (2 * MAX_INPUT)
    return integers, scales, torch.stack(errors, 1)
