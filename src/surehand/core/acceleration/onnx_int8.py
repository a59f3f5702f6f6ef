"""Rewrites the linear layers of an ONNX graph to use the quantisation of the `int8` module.

ONNX Runtime's own quantiser uses one scale for a whole batch, so items would affect each other.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from onnx import helper, numpy_helper

from surehand.core.acceleration import int8
from surehand.core.errors import SetupError

_CONTRIB_DOMAIN = "com.microsoft"


def quantise_graph(model: Any) -> None:
    graph = model.graph
    rewriter = _Rewriter(graph)
    for node in graph.node:
        rewriter.rewrite(node)
    if not rewriter.layers:
        raise SetupError("precision is int8, but the model has no linear layer to quantise.")
    del graph.node[:]
    graph.node.extend(rewriter.nodes)
    used = {name for node in graph.node for name in node.input}
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name in rewriter.layers - used:
            del graph.initializer[index]
    if all(each.domain != _CONTRIB_DOMAIN for each in model.opset_import):
        model.opset_import.append(helper.make_opsetid(_CONTRIB_DOMAIN, 1))


class _Rewriter:
    def __init__(self, graph: Any) -> None:
        self.nodes: list[Any] = []
        self.layers: set[str] = set()
        """The names of the weights that were replaced."""
        self._graph = graph
        self._weights = {each.name: each for each in graph.initializer}
        self._inputs: dict[str, tuple[str, str]] = {}
        self._zero = self._constant(np.uint8(int8.INPUT_ZERO_POINT))

    def rewrite(self, node: Any) -> None:
        # The tanh form is faster, and its error is far below that of int8.
        if node.op_type == "Gelu":
            node = helper.make_node("Gelu", node.input, node.output, approximate="tanh")
        weight = self._weight_of(node)
        if weight is None:
            self.nodes.append(node)
            return
        source, name, *bias = node.input
        self.layers.add(name)
        if source not in self._inputs:
            self._inputs[source] = self._quantised(source)
        rows, steps = self._inputs[source]
        integers, scales = int8.quantise(torch.tensor(weight))
        factors = map(self._constant, (integers.numpy().T, np.float32(1), scales.numpy()))
        sums = self._add("MatMulIntegerToFloat", rows, *factors, self._zero, domain=_CONTRIB_DOMAIN)
        result = self._add("Mul", sums, steps)
        # MatMul's input may have over two dimensions, so restore them.
        if node.op_type == "MatMul":
            sizes = self._add("Shape", source, end=-1), self._constant(np.array([len(weight)]))
            self._add("Reshape", result, self._add("Concat", *sizes, axis=0))
        elif bias:
            self._add("Add", result, *bias)
        self.nodes[-1].output[0] = node.output[0]

    def _weight_of(self, node: Any) -> Any:
        """Return a plain linear layer's weight, with a row for each output, or else None."""
        if node.op_type not in ("MatMul", "Gemm") or node.input[1] not in self._weights:
            return None
        given = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        weight = numpy_helper.to_array(self._weights[node.input[1]])
        is_plain = given.get("alpha", 1) == given.get("beta", 1) == 1 and not given.get("transA")
        is_matrix = weight.ndim == 2 and weight.dtype == np.float32
        if is_plain and is_matrix and weight.size >= int8.MIN_WEIGHTS:
            return weight if given.get("transB") else weight.T
        return None

    def _quantised(self, source: str) -> tuple[str, str]:
        rows = self._add("Flatten", source, axis=-1)
        across = self._constant(np.array([1]))
        highest, lowest = (self._add(name, rows, across) for name in ("ReduceMax", "ReduceMin"))
        floor = self._constant(np.float32(int8.MIN_PEAK))
        peaks = self._add("Max", highest, self._add("Neg", lowest), floor)
        steps = self._add("Div", peaks, self._constant(np.float32(int8.MAX_INPUT)))
        scales = self._add("Reshape", steps, self._constant(np.array([-1])))
        zeros = self._add("Expand", self._zero, self._add("Shape", scales))
        return self._add("QuantizeLinear", rows, scales, zeros, axis=0), steps

    def _add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"int8/node{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], **attributes))
        return name

    def _constant(self, value: Any) -> str:
        name = f"int8/constant{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        return name
