"""Decodes a sequence in CTranslate2 while it is alone, and in a torch batch once others join it.

CTranslate2 has far less overhead for each token, but nothing can join a batch that it has begun.
"""

from __future__ import annotations

import queue
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from surehand.core.acceleration.ctranslate import Converted
from surehand.models.huggingface.decoding.decoder import Decoder, Decoding
from surehand.models.huggingface.decoding.sampling import PlainSettings, Sampler

_MAX_PROMPT = 512  # CTranslate2 cannot be interrupted while it reads a prompt.
_MIN_SOURCE = 3  # It does not translate a text that is only a start token and an end token.


class CTranslate2Decoder(Decoder):
    def __init__(self, converted: Converted, network: Any, batches: Decoder) -> None:
        self._converted, self._network, self._batches = converted, network, batches
        self.max_tokens = batches.max_tokens
        # CTranslate2 ignores the sliding windows of some models.
        self._window = getattr(network.config.get_text_config(), "sliding_window", None)
        self._thread = ThreadPoolExecutor(1, "surehand-ctranslate2")
        self._batched: set[Decoding] = set()
        self._alone: _Run | None = None

    def takes(self, settings: Mapping[str, Any]) -> bool:
        return self._batches.takes(settings)

    def takes_default_requests(self) -> bool:
        settings = {"do_sample": False, "num_beams": 1, "max_new_tokens": 1}
        has_beams = (self._network.generation_config.num_beams or 1) > 1
        is_taken = not has_beams and self.takes(settings)
        return is_taken and self._settings_for(Decoding([0] * _MIN_SOURCE, settings)) is not None

    def add(self, sequence: Decoding) -> None:
        if not self._batched and not self._alone and (settings := self._settings_for(sequence)):
            self._alone = _Run(sequence, settings)
        else:
            self._batches.add(sequence)
            self._batched.add(sequence)

    def step(self, sequences: list[Decoding]) -> None:
        run = self._alone
        if run and not self._batched:
            if not run.has_started:
                run.has_started = True
                self._thread.submit(run.decode, self._converted)
            run.read()
            return
        if run and not (run.sequence.finish_reason or run.sequence.error):
            # The batch reads its prompt and the tokens that it has, and goes on from there.
            self._batches.add(run.sequence)
            self._batched.add(run.sequence)
            run.is_cancelled, self._alone = True, None
        self._batches.step(sequences)

    def remove(self, sequence: Decoding) -> None:
        if self._alone and self._alone.sequence is sequence:
            self._alone.is_cancelled, self._alone = True, None
        else:
            self._batched.remove(sequence)
            self._batches.remove(sequence)

    @torch.inference_mode()
    def _settings_for(self, sequence: Decoding) -> PlainSettings | None:
        """Return None unless CTranslate2 can do all that `generate` would for this sequence."""
        prompt = sequence.prompt
        if len(prompt) > _MAX_PROMPT or max(prompt) >= len(self._converted.vocabulary):
            return None
        settings = Sampler(self._network, sequence).plain_settings()
        start = self._converted.start  # mBART's is the target language, which a request may choose.
        if start and (sequence.start != start or len(prompt) < _MIN_SOURCE):
            return None
        if settings and self._window and len(prompt) + settings.limit > self._window:
            return None
        return settings


class _Run:
    """One call of CTranslate2. It runs on its own thread, so that a step can return each token."""

    def __init__(self, sequence: Decoding, settings: PlainSettings) -> None:
        self.sequence, self._settings = sequence, settings
        self.has_started = self.is_cancelled = False
        self._made: queue.SimpleQueue[int | Exception] = queue.SimpleQueue()

    def decode(self, converted: Converted) -> None:
        def send(step: Any) -> bool:
            self._made.put(step.token_id)
            return self.is_cancelled

        limit, ends, top_k, temperature = self._settings
        top_k = top_k if top_k < len(converted.vocabulary) else 0
        sampling = {"sampling_topk": top_k, "sampling_temperature": temperature}
        try:
            converted.decode(self.sequence.prompt, limit, ends, callback=send, **sampling)
            self._made.put(RuntimeError("CTranslate2 stopped before the end of the text"))
        except Exception as error:
            self._made.put(error)

    def read(self) -> None:
        """Wait for a token. The watchdog sees a hang, since this is on the engine's thread."""
        sequence = self.sequence
        while not (sequence.finish_reason or sequence.error):
            token = self._made.get()
            if isinstance(token, Exception):
                sequence.error = token
                return
            sequence.tokens.append(token)
            if token in self._settings.ends:
                sequence.finish_reason = "stop"
            elif len(sequence.tokens) >= self._settings.limit:
                sequence.finish_reason = "length"
            if self._made.empty():
                return
