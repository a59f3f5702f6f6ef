"""A transformers encoder that skips needless work, in the runtime and precision asked for."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from surehand.core.acceleration import unpadded
from surehand.core.acceleration.accelerate import Accelerated, accelerate_for
from surehand.core.acceleration.packed_linear import (
    keep_fewer_kernels,
    pack_linear_layers,
    return_freed_memory,
)
from surehand.core.acceleration.plan import after_load, current_plan
from surehand.core.errors import SetupError, summarize
from surehand.core.logs import logger

Inputs = dict[str, Any]

_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
_PASSES_PER_TRIM = 32
_PROBES = (
    ("A warm, sharp and very funny film.", "No.", "It was not good, and it was far too long."),
    ("Ada Lovelace was born in London in 1815, and wrote what many call the first program.",),
    ("why", "The parcel never came. Who do I ask?"),
)


def speed_up(network: Any, tokenizer: Any, max_length: int, decides: str | None = None) -> None:
    """Changes the network's forward in place. Any unusual call still gets the library's own.

    `decides` is how a classifier's logits become labels: by the "best", or "each" by its sign.
    """
    plan = current_plan()
    keep_fewer_kernels()
    if plan.settings.precision != "native":
        network.float()
    probes = [_probe(texts, tokenizer, max_length, network.device) for texts in _PROBES]
    forward = _Forward(network.eval(), probes[0])
    forward.skip_padding(probes[0])
    forward.accelerate(probes)
    if decides:
        plan.classifies = True
        forward.decides, forward.margin = decides, plan.settings.close_calls
    network.forward = forward
    after_load(partial(forward.check_again, probes[0], forward.prepared_part(probes[0])))
    if plan.device == "cpu" and (plan.settings.runtime != "compile" or plan.fallbacks):
        after_load(partial(pack_linear_layers, network))


@contextmanager
def exactly(network: Any) -> Iterator[None]:
    """For a comparison that a lower precision's rounding would drown."""
    forward = vars(network).get("forward") if network is not None else None
    if not isinstance(forward, _Forward):
        yield
        return
    forward.is_exact = True
    try:
        yield
    finally:
        forward.is_exact = False


def _probe(texts: Sequence[str], tokenizer: Any, max_length: int, device: Any) -> Inputs:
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


class _Library(torch.nn.Module):
    """The network by its class's forward, with the tensors of its output."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network

    def forward(self, **inputs: Any) -> Any:
        output = type(self.network).forward(self.network, **inputs)
        if isinstance(output, Mapping):
            return type(output)(**{k: v for k, v in output.items() if torch.is_tensor(v)})
        return tuple(each for each in output if torch.is_tensor(each))


class _Forward:
    def __init__(self, network: Any, example: Inputs) -> None:
        self.decides: str | None = None
        self.margin: float | None = None
        self.is_exact = False
        self._network, self._names = network, list(example)
        self._library = _Library(network)
        self._layers: Any = None
        self._fast: Any = None
        """The layers or, without them, the whole network, if either is accelerated."""
        self._torch_stands_aside = False
        self._passes = 0

    @torch.no_grad()
    def skip_padding(self, probe: Inputs) -> None:
        network, base = self._network, self._network.base_model
        self._layers = None
        if not unpadded.is_in_family(base):
            return
        problem = unpadded.misfit(base)
        try:
            if not problem:
                layers = unpadded.Layers(
                    base, type(network).__name__.endswith("SequenceClassification")
                )
                own, ours = self._library(**probe)[0], self._through(layers, probe)[0]
                if own.ndim == 3:
                    own, ours = (each[probe["attention_mask"] != 0] for each in (own, ours))
                rounding = max(1e-4, 8 * torch.finfo(own.dtype).eps) * max(1, own.abs().max())
                if own.shape == ours.shape and (own - ours).abs().max() <= rounding:
                    self._layers = layers
                    return
        except Exception as error:  # Another version of the library may be built another way.
            problem = summarize(error)
        logger.info("Computing on padding too: %s.", problem or "the answers would differ without")

    def accelerate(self, probes: list[Inputs]) -> None:
        if self._layers:
            with torch.no_grad():
                rows = [unpadded.unpad(self._network.base_model, probe) for probe in probes]
            fast = accelerate_for(self._layers, [(each, {}) for each in rows])
        else:
            fast = accelerate_for(self._library, [((), probe) for probe in probes])
        if isinstance(fast, Accelerated):
            self._fast = fast
            self._torch_stands_aside = current_plan().settings.runtime == "onnx"

    @torch.no_grad()
    def prepared_part(self, probe: Inputs) -> Any:
        """What the model itself now gives, where a prepared copy stands in for it."""
        if not self._fast:
            return None
        if self._layers:
            return self._layers(*unpadded.unpad(self._network.base_model, probe))
        return self._library(**probe)[0]

    def check_again(self, probe: Inputs, prepared: Any) -> None:
        """A subclass's `load` may have changed the model since."""
        probe = {name: each.to(self._network.device) for name, each in probe.items()}
        if self._layers:
            self.skip_padding(probe)
        if not self._fast:
            return
        now = self.prepared_part(probe)
        if now.shape != prepared.shape or not torch.allclose(now, prepared, atol=1e-4):
            raise SetupError(
                f"load changed the model after it was prepared for {current_plan()}. "
                "Save the changed model and serve that, or remove those settings."
            )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inputs = None if args or torch.is_grad_enabled() else self._usual(kwargs)
        if inputs is None or self._network.training or not (self._layers or self._fast):
            return type(self._network).forward(self._network, *args, **kwargs)
        self._passes += 1
        if self._passes % _PASSES_PER_TRIM == 0 and inputs["input_ids"].is_cpu:
            return_freed_memory()
        if self.is_exact or not self._fast:
            return self._exactly(inputs)
        with _one_thread(self._torch_stands_aside):
            output = self._through(self._fast, inputs) if self._layers else self._fast(**inputs)
        if self.margin:
            close = (_margins(output[0], self.decides) < self.margin).nonzero().squeeze(1)
            if len(close):
                output[0][close] = self._exactly({k: v[close] for k, v in inputs.items()})[0]
        return output

    def _usual(self, given: Inputs) -> Inputs | None:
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

    def _exactly(self, inputs: Inputs) -> Any:
        return self._through(self._layers, inputs) if self._layers else self._library(**inputs)

    def _through(self, layers: Any, inputs: Inputs) -> Any:
        """The library's own head, on our layers."""
        from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions

        base = self._network.base_model
        rows, slots, places, bias = unpadded.unpad(base, inputs)
        rows = layers(rows, slots, places, bias)
        hidden = rows[:, None] if layers.first_only else rows[slots]
        pooler = getattr(base, "pooler", None)
        output = BaseModelOutputWithPoolingAndCrossAttentions(
            last_hidden_state=hidden, pooler_output=pooler and pooler(hidden)
        )
        if base is self._network:
            return output
        # On shallow copies, since another thread may be in the model.
        head, stand_in = copy.copy(self._network), copy.copy(base)
        stand_in.forward = lambda *_, **__: output
        head._modules = {**head._modules, head.base_model_prefix: stand_in}
        return type(head).forward(head, **inputs)


def _margins(logits: Any, decides: str | None) -> Any:
    if decides == "each" or logits.shape[-1] == 1:
        return logits.abs().amin(-1)
    best = logits.topk(2).values
    return best[:, 0] - best[:, 1]


@contextmanager
def _one_thread(is_wanted: bool) -> Iterator[None]:
    """After an operation torch's threads spin, on the cores that ONNX Runtime's then need."""
    threads = torch.get_num_threads() if is_wanted else 1
    if threads > 1:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if threads > 1:
            torch.set_num_threads(threads)
