"""Optimises a transformers encoder: it skips padding, and applies the runtime and precision."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from surehand.core.acceleration import unpadded
from surehand.core.acceleration.accelerate import Accelerated, accelerate_for
from surehand.core.acceleration.backends import weights_dtype
from surehand.core.acceleration.packed_linear import (
    limit_kernel_caches,
    pack_linear_layers,
    trim_heap,
)
from surehand.core.acceleration.padding import equal_within_rounding, probing
from surehand.core.acceleration.plan import after_load, current_plan, needs_preparing
from surehand.core.acceleration.precision import apply_precision, half_dtype, is_quantised
from surehand.core.acceleration.tf32 import full_float32
from surehand.core.errors import SetupError, summarize
from surehand.core.logs import logger

Inputs = dict[str, Any]

_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
_PASSES_PER_TRIM = 32
_SAMPLE_BATCHES = (
    ("A warm, sharp and very funny film.", "No.", "It was not good, and it was far too long."),
    ("Ada Lovelace was born in London in 1815, and wrote what many call the first program.",),
    ("why", "The parcel never came. Who do I ask?"),
)


def optimise_encoder(
    network: Any, tokenizer: Any, max_length: int, decision_rule: str | None = None
) -> None:
    """Replace the network's `forward` with a faster one. Unusual calls still go to the original.

    For a classifier, `decision_rule` says how logits become labels, which `close_calls` needs to
    know. "best" picks the largest logit, and "each" judges each label by the sign of its logit.
    """
    plan = current_plan()
    limit_kernel_caches()
    if is_quantised(network) and plan.settings.precision != "native":
        apply_precision(network)
        return
    # `close_calls` needs the float32 weights too, so it converts a copy of them instead.
    half = None if plan.settings.close_calls else half_dtype()
    if plan.settings.precision != "native" and weights_dtype(network) != half:
        network.float()
    if needs_preparing(plan.settings) and not half:
        network.to(plan.device)
    samples = [_tokenize(texts, tokenizer, max_length, network.device) for texts in _SAMPLE_BATCHES]
    forward = _OptimisedForward(network.eval(), samples[0])
    forward.skip_padding(samples[0])
    if half:
        plan.modules += 1  # It takes any runtime, even if the conversion then falls back.
    else:
        forward.accelerate(samples)
    if decision_rule:
        plan.classifies = True
        forward.decision_rule, forward.margin = decision_rule, plan.settings.close_calls
    network.forward = forward
    after_load(partial(forward.check_after_load, samples[0], forward.reference_output(samples[0])))
    if half:
        after_load(partial(forward.convert, samples))
    if plan.device == "cpu" and (plan.settings.runtime != "compile" or plan.fallbacks):
        after_load(partial(pack_linear_layers, network))


def _tokenize(texts: Sequence[str], tokenizer: Any, max_length: int, device: Any) -> Inputs:
    tokens = tokenizer(list(texts), truncation=True, max_length=max_length)
    longest = max(map(len, tokens["input_ids"]))
    fill = {"input_ids": tokenizer.pad_token_id or 0}
    return {
        name: torch.tensor(
            [row + [fill.get(name, 0)] * (longest - len(row)) for row in rows], device=device
        )
        for name, rows in tokens.items()
        if name in _INPUTS
    }


class _OriginalForward(torch.nn.Module):
    """Calls the `forward` of the network's class, and keeps only the tensors of its output."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network

    def forward(self, **inputs: Any) -> Any:
        output = type(self.network).forward(self.network, **inputs)
        if isinstance(output, Mapping):
            return type(output)(**{k: v for k, v in output.items() if torch.is_tensor(v)})
        return tuple(each for each in output if torch.is_tensor(each))


class _OptimisedForward:
    """The replacement for a network's `forward`."""

    def __init__(self, network: Any, example: Inputs) -> None:
        self.decision_rule: str | None = None
        self.margin: float | None = None
        self._network, self._names = network, list(example)
        self._original = _OriginalForward(network)
        self._layers: Any = None
        self._fast: Any = None
        """The accelerated layers, or else the accelerated whole network, or else None."""
        self._uses_onnx = False
        self._passes = 0

    @torch.no_grad()
    @full_float32()
    def skip_padding(self, sample: Inputs) -> None:
        """Use `UnpaddedLayers` if the model suits them and gives the same answers with them."""
        network, base = self._network, self._network.base_model
        self._layers = None
        if not unpadded.is_in_family(base):
            return
        problem = unpadded.incompatibility(base)
        try:
            if not problem:
                layers = unpadded.UnpaddedLayers(
                    base, type(network).__name__.endswith("SequenceClassification")
                )
                expected = self._original(**sample)[0]
                actual = self._run_layers(layers, sample)[0]
                if expected.ndim == 3:  # There is a row for each token, so compare the real ones.
                    is_real = sample["attention_mask"] != 0
                    expected, actual = expected[is_real], actual[is_real]
                if equal_within_rounding(actual, expected, expected.dtype):
                    self._layers = layers
                    return
        except Exception as error:  # Another version of transformers may have other parts.
            problem = summarize(error)
        logger.info("Computing on padding too: %s.", problem or "the answers would differ without")

    def convert(self, samples: list[Inputs]) -> None:
        """Convert the network itself to half precision, and then compile it if that is set."""

        def probe() -> list[Any]:
            outputs = [self._run_own_weights(self._on_device(each))[0] for each in samples]
            return [torch.cat([each.flatten() for each in outputs])]

        is_half = apply_precision(self._network, probe=probe)
        if is_half and current_plan().settings.runtime != "eager":
            self.accelerate(list(map(self._on_device, samples)), is_converted=True)

    def _on_device(self, sample: Inputs) -> Inputs:
        return {name: each.to(self._network.device) for name, each in sample.items()}

    def accelerate(self, samples: list[Inputs], is_converted: bool = False) -> None:
        if self._layers:
            with torch.no_grad():
                rows = [unpadded.unpad(self._network.base_model, sample) for sample in samples]
            fast = accelerate_for(self._layers, [(each, {}) for each in rows], is_converted)
        else:
            fast = accelerate_for(
                self._original, [((), sample) for sample in samples], is_converted
            )
        if isinstance(fast, Accelerated):
            self._fast = fast
            self._uses_onnx = current_plan().settings.runtime == "onnx"

    @torch.no_grad()
    @full_float32()
    def reference_output(self, sample: Inputs) -> Any:
        """Return the current float output of the part that was accelerated, if there is one."""
        if not self._fast:
            return None
        if self._layers:
            return self._layers(*unpadded.unpad(self._network.base_model, sample))
        return self._original(**sample)[0]

    def check_after_load(self, sample: Inputs, prepared: Any) -> None:
        """Repeat the checks, because a subclass's `load` may have changed the model since."""
        sample = self._on_device(sample)
        if self._layers:
            self.skip_padding(sample)
        if not self._fast:
            return
        now = self.reference_output(sample)
        if now.shape != prepared.shape or not torch.allclose(now, prepared, atol=1e-4):
            raise SetupError(
                f"load changed the model after it was prepared for {current_plan()}. "
                "Save the changed model and serve that, or remove those settings."
            )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inputs = None if args or torch.is_grad_enabled() else self._standard_inputs(kwargs)
        if inputs is None or self._network.training or not (self._layers or self._fast):
            return type(self._network).forward(self._network, *args, **kwargs)
        self._passes += 1
        if self._passes % _PASSES_PER_TRIM == 0 and inputs["input_ids"].is_cpu:
            trim_heap()
        if not self._fast or probing.get():
            return self._run_own_weights(inputs)
        with _one_thread(self._uses_onnx):
            output = self._run_layers(self._fast, inputs) if self._layers else self._fast(**inputs)
        if self.margin:
            close = (_margins(output[0], self.decision_rule) < self.margin).nonzero().squeeze(1)
            if len(close):
                close_inputs = {name: each[close] for name, each in inputs.items()}
                output[0][close] = self._run_own_weights(close_inputs)[0]
        return output

    def _standard_inputs(self, given: Inputs) -> Inputs | None:
        """Return the token tensors of a plain call, or None if the call asks for anything more."""
        inputs = {name: given[name] for name in _INPUTS if given.get(name) is not None}
        asks_for_more = not given.get("return_dict", True) or any(
            torch.is_tensor(value) or (name.startswith("output_") and value)
            for name, value in given.items()
            if name not in inputs
        )
        if asks_for_more or any(getattr(inputs.get(n), "ndim", 0) != 2 for n in _INPUTS[:2]):
            return None
        if "token_type_ids" in self._names and "token_type_ids" not in inputs:
            inputs["token_type_ids"] = torch.zeros_like(inputs["input_ids"])
        return inputs

    def _run_own_weights(self, inputs: Inputs) -> Any:
        return self._run_layers(self._layers, inputs) if self._layers else self._original(**inputs)

    def _run_layers(self, layers: Any, inputs: Inputs) -> Any:
        """Run `layers` in place of the encoder, and then the network's own head."""
        from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions

        base = self._network.base_model
        rows, slots, positions, bias = unpadded.unpad(base, inputs)
        rows = layers(rows, slots, positions, bias)
        hidden = rows[:, None] if layers.first_only else rows[slots]
        pooler = getattr(base, "pooler", None)
        output = BaseModelOutputWithPoolingAndCrossAttentions(
            last_hidden_state=hidden, pooler_output=pooler and pooler(hidden)
        )
        if base is self._network:
            return output
        # Change shallow copies, because another thread may be running the model.
        head, stub = copy.copy(self._network), copy.copy(base)
        stub.forward = lambda *_, **__: output
        head._modules = {**head._modules, head.base_model_prefix: stub}
        return type(head).forward(head, **inputs)


def _margins(logits: Any, decision_rule: str | None) -> Any:
    """Return how far each row's logits are from giving a different label."""
    if decision_rule == "each" or logits.shape[-1] == 1:
        return logits.abs().amin(-1)
    best = logits.topk(2).values
    return best[:, 0] - best[:, 1]


@contextmanager
def _one_thread(enabled: bool) -> Iterator[None]:
    """Limit torch to one thread, or its idle threads spin on the cores that ONNX Runtime needs."""
    threads = torch.get_num_threads() if enabled else 1
    if threads > 1:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if threads > 1:
            torch.set_num_threads(threads)
