"""Lets the items of a chunk share the forward passes of a transformers pipeline.

A pipeline's own `batch_size` pads every kind of input, and leaves the padding in the answers. So
here the pipeline is called with one item at a time, and only the model sees a batch:

1. Each item's call is stopped after `preprocess`, to learn what the model will be asked.
2. Neighbouring inputs are grouped, if they have equal shapes or are texts that may be padded.
3. Each call runs again from there. In place of a pass, it gets its own row of its group's outputs.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from transformers.pipelines.base import ChunkPipeline
from transformers.utils import ModelOutput

from surehand.core.acceleration.padding import equal_within_rounding, padding_is_safe
from surehand.core.acceleration.tf32 import full_float32
from surehand.core.logs import logger
from surehand.models.huggingface.overriding import overriding

Inputs = dict[str, Any]
"""The keyword arguments of a forward pass for one item."""

_TOKEN_KEYS = {"input_ids", "attention_mask", "token_type_ids"}
# Some models, such as BigBird and Phi-3, compute differently once a batch passes a greater length.
_MAX_PADDED_TOKENS = 512
# These bound a pass's memory, in tokens. The chunk's budget cannot, as one item may be many passes.
_CPU_BUDGET, _GPU_BUDGET = 512, 2048
_NUMBERS_PER_TOKEN = 3 * 16 * 16  # A vision transformer makes a token of such a patch.


class PipelineBatcher:
    def __init__(self, pipeline: Any) -> None:
        self._pipeline = pipeline
        self._is_safe: bool | None = None
        """Whether a shared pass gives the outputs of separate ones, or None until it is tested."""

    def run(self, calls: Sequence[Callable[[], Any]]) -> list[Any]:
        """Return the answers of `calls`, each of which calls the pipeline with one item."""
        pipeline = self._pipeline
        is_chunked = isinstance(pipeline, ChunkPipeline)  # Zero-shot has a pass for each label.
        if (
            self._is_safe is False
            or not _is_stock(pipeline)
            or (len(calls) == 1 and not is_chunked)
        ):
            return [call() for call in calls]
        model = pipeline.model
        prepared = [self._preprocessed(call, is_chunked) for call in calls]
        expected = deque(self._model_inputs(part) for parts in prepared for part in parts)
        budget = _CPU_BUDGET if pipeline.device.type == "cpu" else _GPU_BUDGET
        groups = _groups(expected, budget)
        # This is lazy, so that only one group's outputs are held at a time.
        outputs = (row for group in groups for row in self._run(model, group))

        def replay(**inputs: Any) -> Any:
            output, is_expected = next(outputs), _are_equal(inputs, expected.popleft())
            return output if is_expected and output is not None else model(**inputs)

        answers = []
        for call, parts in zip(calls, prepared):
            preprocess = partial(_give, iter(parts) if is_chunked else parts[0])
            stand_in = overriding(pipeline, "model", _StandIn(model, replay))
            with overriding(pipeline, "preprocess", preprocess), stand_in:
                answers.append(call())
        return answers

    def _preprocessed(self, call: Callable[[], Any], is_chunked: bool) -> list[Any]:
        preprocess = self._pipeline.preprocess

        def stop(*arguments: Any, **keywords: Any) -> None:
            prepared = preprocess(*arguments, **keywords)
            raise _Stopped(list(prepared) if is_chunked else [prepared])

        with overriding(self._pipeline, "preprocess", stop):
            return list(_until_stopped(call))

    def _model_inputs(self, part: Any) -> Inputs:
        def stop(**inputs: Any) -> None:
            raise _Stopped(inputs)

        with overriding(self._pipeline, "model", _StandIn(self._pipeline.model, stop)):
            return dict(_until_stopped(partial(self._pipeline.forward, part)))

    def _run(self, model: Any, group: list[Inputs]) -> Sequence[Any]:
        """Return each input's outputs from a shared pass, or None for each that must run alone."""
        alone = [None] * len(group)
        if len(group) == 1 or self._is_safe is False:
            return alone
        try:
            if self._is_safe is None:
                self._is_safe = self._test(model, group)
            return _shared_pass(model, group) if self._is_safe else alone
        except Exception as error:
            # Inputs that fail together may work alone, as in BART if one has an extra end token.
            logger.debug("A shared pass raised %s, so its items run alone.", type(error).__name__)
            return alone

    def _test(self, model: Any, group: list[Inputs]) -> bool | None:
        """Compare a shared pass with separate ones. Return None if this group cannot tell."""
        first = group[0]
        if _is_text(first):
            return padding_is_safe(partial(self._text_outputs, model, first), model.dtype)
        other = next((inputs for inputs in group if not _are_equal(inputs, first)), None)
        if other is None:
            return None
        with full_float32():
            try:
                shared = _numbers(_shared_pass(model, [first, other])[1])
                alone = _numbers(_shared_pass(model, [other])[0])
            except _NoRowsError:
                is_safe = False
            else:
                is_close = partial(equal_within_rounding, dtype=model.dtype)
                is_safe = len(shared) == len(alone) and all(map(is_close, shared, alone))
        if not is_safe:
            logger.info("A batch would change this model's answers, so items run one at a time.")
        return is_safe

    def _text_outputs(self, model: Any, like: Inputs, texts: list[str]) -> list[Any]:
        group = []
        for text in texts:
            tokens = self._pipeline.tokenizer(text, truncation=True, return_tensors="pt")
            group.append({**like, **{k: tokens[k].to(like[k].device) for k in _tensors(like)}})
        return [torch.cat(_numbers(row)) for row in _shared_pass(model, group)]


class _StandIn:
    """Has a model's attributes, and calls a function in its place."""

    def __init__(self, model: Any, function: Callable[..., Any]) -> None:
        self.__model, self.__function = model, function

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__model, name)

    def __call__(self, **inputs: Any) -> Any:
        return self.__function(**inputs)


class _Stopped(Exception):
    """Ends a call of the pipeline early, with the value that the call had reached."""

    def __init__(self, value: Any) -> None:
        super().__init__()  # The value comes from an input, so it stays out of the message.
        self.value = value


class _NoRowsError(ValueError):
    """An output of the model does not have one row for each input."""


def _is_stock(pipeline: Any) -> bool:
    """Whether the pipeline has transformers' own steps, of which only one calls the model."""
    is_changed = vars(pipeline).keys() & {"preprocess", "forward", "_forward", "postprocess"}
    return type(pipeline).__module__.startswith("transformers.pipelines.") and not is_changed


def _until_stopped(call: Callable[[], Any]) -> Any:
    try:
        call()
    except _Stopped as stopped:
        return stopped.value
    raise RuntimeError("The pipeline answered without calling its preprocess or its model.")


def _give(value: Any, /, *arguments: Any, **keywords: Any) -> Any:
    return value


def _tensors(inputs: Inputs) -> Inputs:
    return {name: value for name, value in inputs.items() if torch.is_tensor(value)}


def _is_text(inputs: Inputs) -> bool:
    return "input_ids" in inputs and _tensors(inputs).keys() <= _TOKEN_KEYS


def _are_equal(one: Inputs, other: Inputs) -> bool:
    return one.keys() == other.keys() and all(
        torch.equal(value, other[name]) if torch.is_tensor(value) else value is other[name]
        for name, value in one.items()
    )


def _size(inputs: Inputs) -> float:
    """Return about how many tokens the model makes of the inputs."""
    if _is_text(inputs):
        return float(inputs["input_ids"].numel())
    return float(max(each.numel() for each in _tensors(inputs).values()) / _NUMBERS_PER_TOKEN)


def _kind(inputs: Inputs) -> object:
    """Return a value that is equal for inputs that may share a pass."""
    tensors = _tensors(inputs)
    if any(each.shape[:1] != (1,) for each in tensors.values()):
        return object()
    may_pad = _is_text(inputs) and _size(inputs) <= _MAX_PADDED_TOKENS
    shapes = {name: (each.dtype, may_pad or each.shape) for name, each in tensors.items()}
    return shapes, {name: id(value) for name, value in inputs.items() if name not in tensors}


def _groups(passes: Iterable[Inputs], budget: float) -> list[list[Inputs]]:
    """Group neighbours of one kind. Padding counts in the budget, and is at most half a pass."""
    groups: list[list[Inputs]] = []
    last_kind, sizes = None, list[float]()
    for inputs in passes:
        kind, size = _kind(inputs), _size(inputs)
        sizes.append(size)
        if kind != last_kind or len(sizes) * max(sizes) > min(budget, 2 * sum(sizes)):
            groups.append([])
            last_kind, sizes = kind, [size]
        groups[-1].append(inputs)
    return groups


def _shared_pass(model: Any, group: list[Inputs]) -> list[Any]:
    if _is_text(group[0]):
        return _padded_pass(model, group)
    batch = {name: torch.cat([each[name] for each in group]) for name in _tensors(group[0])}
    output = model(**{**group[0], **batch})
    return [_row(output, index, len(group)) for index in range(len(group))]


def _padded_pass(model: Any, group: list[Inputs]) -> list[Any]:
    """Pad texts on the right, where no token's position changes, and cut their outputs back."""
    fill = {"input_ids": getattr(model.config, "pad_token_id", None) or 0}
    pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
    batch = {
        name: pad([each[name][0] for each in group], padding_value=fill.get(name, 0))
        for name in _tensors(group[0])
    }
    output = model(**{**group[0], **batch})
    if not isinstance(output, Mapping):
        raise _NoRowsError
    # A text pipeline reads the logits or the first output. Each has a row for a text or a token.
    read = {name: output[name] for name in (next(iter(output)), "logits") if name in output}
    rows = []
    for index, inputs in enumerate(group):
        row = _row(read, index, len(group))
        for name, value in list(row.items()):
            if value.ndim == 3 and value.shape[1] == batch["input_ids"].shape[1]:
                row[name] = value[:, : inputs["input_ids"].shape[1]]
            elif value.ndim != 2:
                raise _NoRowsError
        rows.append(row)
    return rows


def _row(output: Any, index: int, count: int) -> Any:
    """Return one input's part of the outputs for `count` inputs, as a batch of one."""
    if isinstance(output, Mapping):
        return ModelOutput({name: _row(each, index, count) for name, each in output.items()})
    if isinstance(output, (list, tuple)):
        return type(output)(_row(each, index, count) for each in output)
    if not torch.is_tensor(output) or output.shape[:1] != (count,):
        raise _NoRowsError
    return output[index : index + 1]


def _numbers(output: Any) -> list[Any]:
    """Return the numbers of each tensor in the outputs."""
    if torch.is_tensor(output):
        return [output.flatten().float()] if output.numel() else []
    parts = output.values() if isinstance(output, Mapping) else output
    return [numbers for part in parts for numbers in _numbers(part)]
