"""Optimises a transformers encoder: it skips padding, and applies the runtime and precision."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from surehand.core.acceleration import unpadded
from surehand.core.acceleration.accelerate import Accelerated, accelerate_for
from surehand.core.acceleration.attention_interface import LibraryLayers, restore_attention
from surehand.core.acceleration.backends import weights_dtype
from surehand.core.acceleration.close_calls import are_close_calls
from surehand.core.acceleration.float32 import wants_float32
from surehand.core.acceleration.packed_linear import (
    limit_kernel_caches,
    pack_linear_layers,
    release_weights,
    trim_heap,
)
from surehand.core.acceleration.padding import equal_within_rounding
from surehand.core.acceleration.plan import after_load, current_plan, keeps_float32, needs_preparing
from surehand.core.acceleration.precision import apply_precision, half_dtype, is_quantised
from surehand.core.acceleration.prepared import saved_inputs_of_next_module
from surehand.core.acceleration.runtime_trial import OnnxCopy, Round, faster_copy
from surehand.core.acceleration.tf32 import full_float32
from surehand.core.acceleration.unpadded import Inputs
from surehand.core.errors import SetupError, summarize
from surehand.core.logs import logger

_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
_CHANGE_ATTENTION = ("cache", "is_causal", "past_key_values")
_PASSES_PER_TRIM = 32
# ONNX Runtime holds a score for each head and pair of tokens at once, and keeps that memory.
_MAX_PAIRS_IN_ONNX = 2**21
_TRIAL_ROUNDS = 7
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
    half = None if keeps_float32(plan.settings) else half_dtype()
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
    after_load(partial(forward.check_after_load, samples, forward.reference_outputs(samples[0])))
    if half:
        after_load(partial(forward.convert, samples))
    if plan.device == "cpu" and (plan.settings.runtime != "compile" or plan.fallbacks):
        after_load(partial(forward.finish, partial(_trial_inputs, tokenizer, max_length)))


def keep_to_one_thread(layers: Iterable[torch.nn.Module]) -> None:
    """Run the small layers after an encoder on one thread, if the encoder is in ONNX Runtime.

    Otherwise they wake torch's other threads, which then spin on the cores during the next chunk.
    Call this once the runtime has been chosen.
    """
    plan = current_plan()
    if plan.chosen_runtime == "onnx" or (plan.settings.runtime == "onnx" and not plan.fallbacks):
        for layer in layers:
            layer.forward = partial(_forward_on_one_thread, layer)


def _forward_on_one_thread(layer: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    with _one_thread(True):
        return type(layer).forward(layer, *args, **kwargs)


def _trial_inputs(tokenizer: Any, max_length: int) -> Iterator[tuple[Inputs, Inputs]]:
    """Yield a sentence and a chunk of about 200 tokens, a little longer each time."""
    texts = [text for batch in _SAMPLE_BATCHES for text in batch]
    for count in range(_TRIAL_ROUNDS):
        alone = texts[3] + " So" * count
        batches = [alone], [alone, *texts * 2, texts[3], texts[3]]
        item, chunk = (_tokenize(each, tokenizer, max_length, "cpu") for each in batches)
        yield item, chunk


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
        if torch.is_tensor(output):
            return output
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
        self._onnx_copy: OnnxCopy | None = None
        """The layers in ONNX Runtime, if a trial chose that. They give the same answers."""
        self._uses_onnx = False
        self._passes = 0
        self._has_warned = False

    @torch.no_grad()
    @full_float32()
    def skip_padding(self, sample: Inputs) -> None:
        """Use unpadded layers if the model suits them and gives the same answers with them."""
        network, base = self._network, self._network.base_model
        self._layers = None
        if not unpadded.is_in_family(base):
            return
        try:
            if not (problem := unpadded.incompatibility(base, current_plan().settings.runtime)):
                layers = unpadded.layers_of(network)
                expected = self._original(**sample)[0]
                actual = unpadded.run_network(network, layers, layers, sample)[0]
                if expected.ndim == 3:  # There is a row for each token, so compare the real ones.
                    is_real = sample["attention_mask"] != 0
                    expected, actual = expected[is_real], actual[is_real]
                if equal_within_rounding(actual, expected, expected.dtype):
                    self._layers = layers
                    return
        except Exception as error:  # Another version of transformers may have other parts.
            problem = summarize(error)
        restore_attention(base)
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

    def _arguments(self, inputs: Inputs) -> Any:
        return self._layers.arguments(self._network.base_model, inputs)

    def accelerate(self, samples: list[Inputs], is_converted: bool = False) -> None:
        # An older archive may have been prepared and tuned with padding, for token ids.
        saved = saved_inputs_of_next_module()
        if saved and not saved[0].is_floating_point():
            self._layers = None
            restore_attention(self._network.base_model)
        if self._layers:
            with torch.no_grad():
                rows = list(map(self._arguments, samples))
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
    def reference_outputs(self, sample: Inputs) -> list[Any]:
        """If anything is accelerated, return the network's output and then that of its layers."""
        if not self._fast:
            return []
        layers = [self._layers(*self._arguments(sample))] if self._layers else []
        return [self._original(**sample)[0], *layers]

    def check_after_load(self, samples: list[Inputs], before: list[Any]) -> None:
        """Repeat the checks, because a subclass's `load` may have changed the model since."""
        samples = list(map(self._on_device, samples))
        if self._layers:
            self.skip_padding(samples[0])
        now = self.reference_outputs(samples[0])
        if not now:
            return
        old, new = before[len(now) - 1], now[-1]
        if new.shape != old.shape or not torch.allclose(new, old, atol=1e-4):
            raise SetupError(
                f"load changed the model after it was prepared for {current_plan()}. "
                "Save the changed model and serve that, or remove those settings."
            )
        if len(now) < len(before):  # It gives the same answers, but can no longer skip padding.
            self._fast, self._uses_onnx = None, False
            self.accelerate(samples)

    def finish(self, trial_inputs: Callable[[], Iterable[tuple[Inputs, Inputs]]]) -> None:
        """Choose a runtime if none is set, and keep the weights only in the forms that run."""

        def rounds() -> list[Round]:
            return [(self._arguments(one), self._arguments(many)) for one, many in trial_inputs()]

        if self._layers:
            self._onnx_copy = faster_copy(self._layers, rounds)
        if self._uses_onnx and not keeps_float32(current_plan().settings):
            release_weights(self._network)
        elif not self._onnx_copy:
            pack_linear_layers(self._network)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inputs = None if args or torch.is_grad_enabled() else self._standard_inputs(kwargs)
        if inputs is None or self._network.training or not (self._layers or self._fast):
            if self._fast and not self._has_warned:
                self._has_warned = True
                logger.warning(
                    "A call ran in the library's own code, as later ones may. The chosen runtime "
                    "and precision serve calls that pass input_ids and attention_mask by name, "
                    "without gradients, and ask for no further output."
                )
            return type(self._network).forward(self._network, *args, **kwargs)
        self._passes += 1
        if self._passes % _PASSES_PER_TRIM == 0 and inputs["input_ids"].is_cpu:
            trim_heap()
        labels = {"labels": kwargs["labels"]} if kwargs.get("labels") is not None else {}
        if self._onnx_copy and self._suits_onnx_copy(inputs):
            with _one_thread(True):
                return self._run_layers(self._onnx_copy, inputs, **labels)
        if not self._fast or wants_float32.get():
            return self._run_own_weights(inputs, **labels)
        with _one_thread(self._uses_onnx):
            if self._layers:
                output = self._run_layers(self._fast, inputs, **labels)
            else:
                output = self._fast(**inputs)
        if self.margin:
            logits = output[len(labels)]  # With labels, the loss comes first.
            close = are_close_calls(logits, self.decision_rule, self.margin).nonzero().squeeze(1)
            if len(close):
                close_inputs = {name: each[close] for name, each in inputs.items()}
                logits[close] = self._run_own_weights(close_inputs)[0]
        return output

    def _suits_onnx_copy(self, inputs: Inputs) -> bool:
        texts, width = inputs["input_ids"].shape
        is_small = texts * width**2 <= _MAX_PAIRS_IN_ONNX
        is_exact = not torch.is_autocast_enabled("cpu")
        return is_small and is_exact and bool(self._onnx_copy and self._onnx_copy.is_usable())

    def _standard_inputs(self, given: Inputs) -> Inputs | None:
        """Return the token tensors of a plain call, or None if the call asks for anything more."""
        inputs = {name: given[name] for name in _INPUTS if given.get(name) is not None}
        asks_for_more = not given.get("return_dict", True) or any(
            _asks_for_more(self._network, name, value)
            for name, value in given.items()
            if name not in inputs and not (name == "labels" and self._layers)
        )
        if asks_for_more or any(getattr(inputs.get(n), "ndim", 0) != 2 for n in _INPUTS[:2]):
            return None
        types = inputs.get("token_type_ids")
        if _is_general(self._layers) and types is not None and types.any():
            return None
        if "token_type_ids" in self._names and "token_type_ids" not in inputs:
            inputs["token_type_ids"] = torch.zeros_like(inputs["input_ids"])
        return inputs

    def _run_own_weights(self, inputs: Inputs, **for_head: Any) -> Any:
        # With nothing to skip, the library's attention is the better: it may need no mask.
        if not self._layers or (
            _is_general(self._layers)
            and (inputs["attention_mask"].all() or not self._layers.keeps_texts_apart)
        ):
            return self._original(**inputs, **for_head)
        return self._run_layers(self._layers, inputs, **for_head)

    def _run_layers(self, run: Any, inputs: Inputs, **for_head: Any) -> Any:
        return unpadded.run_network(self._network, self._layers, run, inputs, **for_head)


def _asks_for_more(network: Any, name: str, value: Any) -> bool:
    if name.startswith("output_") or name == "use_cache":
        return bool(value)
    if value is None or name == "return_dict":
        return False
    # transformers' own models ignore the other values that sentence-transformers passes them.
    is_stock = type(network).__module__.startswith("transformers.")
    return torch.is_tensor(value) or name in _CHANGE_ATTENTION or not is_stock


def _is_general(layers: Any) -> bool:
    return isinstance(layers, LibraryLayers)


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
