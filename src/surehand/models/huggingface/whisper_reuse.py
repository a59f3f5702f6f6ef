"""Saves the work that Whisper's `generate` repeats for one sound, with no change in its answers.

It encodes a sound once to detect the language, and again to transcribe it. It also computes the
encoded sound's keys and values for each beam, and copies them all at every step, although they are
the same in every beam.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, update_wrapper
from typing import Any

import torch
from transformers import DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from surehand.core.acceleration.decoders import is_compiled
from surehand.models.huggingface.overriding import overriding


@contextmanager
def reusing_encodings(network: Any) -> Iterator[None]:
    """Apply both savings inside the block. Nothing is kept after it."""
    is_eager = isinstance(network, torch.nn.Module) and not is_compiled(network)
    with ExitStack() as stack:
        if is_eager:
            reuse = _Reuse()
            steps: list[tuple[Any, Any]] = [(network.get_encoder(), reuse.encode)]
            steps += [(layer.encoder_attn, reuse.attend) for layer in network.get_decoder().layers]
            for module, step in steps:
                # `generate` reads the signature of the encoder's `forward`.
                forward = update_wrapper(partial(step, module.forward), module.forward)
                stack.enter_context(overriding(module, "forward", forward))
        yield


class _Reuse:
    def __init__(self) -> None:
        self._features: Any = None
        self._encoded: Any = None

    def encode(self, forward: Any, input_features: Any, **keywords: Any) -> Any:
        wants_more = keywords.get("output_attentions") or keywords.get("output_hidden_states")
        is_known = self._features is not None and torch.equal(input_features, self._features)
        if is_known and not wants_more:
            return BaseModelOutput(last_hidden_state=self._encoded)
        output = forward(input_features, **keywords)
        self._features, self._encoded = input_features, output[0]
        return output

    def attend(
        self, forward: Any, hidden_states: Any, key_value_states: Any, **keywords: Any
    ) -> Any:
        """Run cross-attention with the beams of one sound as the queries of a single row."""
        # The cache's keyword differs between versions of transformers.
        caches = [each for each in keywords.values() if isinstance(each, EncoderDecoderCache)]
        cache = caches[0].cross_attention_cache if caches else None
        beams, length, width = hidden_states.shape
        is_one_sound = self._encoded is not None and len(self._encoded) == 1
        if beams == 1 or not is_one_sound or not isinstance(cache, DynamicCache):
            return forward(hidden_states, key_value_states=key_value_states, **keywords)
        vars(cache)["reorder_cache"] = lambda beam_idx: None  # Its one row serves every beam.
        queries = hidden_states.reshape(1, beams * length, width)
        output, weights = forward(queries, key_value_states=key_value_states[:1], **keywords)
        if weights is not None:  # Word timestamps are found from these.
            weights = weights[0].unflatten(1, (beams, length)).transpose(0, 1)
        return output.reshape(beams, length, width), weights
