"""Decodes sequences in shared passes. Steps take turns to read prompts and to extend answers."""

from __future__ import annotations

import traceback
from collections.abc import Mapping
from typing import Any, Callable

import torch

from surehand.core.devices.resources import is_out_of_memory
from surehand.models.huggingface.decoding.decoder import Decoder, Decoding
from surehand.models.huggingface.decoding.passes import Batch, Passes, Row
from surehand.models.huggingface.decoding.sampling import Sampler, decodes_plainly

_CPU_CHUNK = 256
_GPU_CHUNK = 2048
_FREE_PADDING = 4096  # Attending to this many tokens costs less than another pass.


class BatchDecoder(Decoder):
    def __init__(self, passes: Passes, max_tokens: int, is_current: Callable[[], bool]) -> None:
        """`is_current` says whether the passes still compute what the handler's model does."""
        self._passes, self._is_current = passes, is_current
        self.max_tokens = max_tokens
        self.chunk = _CPU_CHUNK if passes.model.device.type == "cpu" else _GPU_CHUNK
        """How many tokens of prompts one step reads."""
        self._free_padding = min(_FREE_PADDING, max_tokens // 4)
        self._rows: dict[Decoding, Row] = {}
        self._samplers: dict[Row, tuple[Decoding, Sampler]] = {}
        self._unread: list[Row] = []
        """The rows whose prompts are not all cached, in the order of their turns."""
        self._set_aside: set[Row] = set()
        """The unread rows that ran out of memory, and wait for another row to end."""
        self._batches: list[Batch] = []
        self._has_just_read = False

    def takes(self, settings: Mapping[str, Any]) -> bool:
        return self._is_current() and decodes_plainly(self._passes.model, settings)

    @torch.inference_mode()
    def add(self, sequence: Decoding) -> None:
        sampler = Sampler(self._passes.model, sequence)
        # It has tokens already if another backend began it.
        tokens = sequence.start + sequence.tokens
        source = sequence.prompt if self._passes.has_encoder else []
        row = Row(tokens, source, needs_logits=sampler.needs_logits)
        self._rows[sequence], self._samplers[row] = row, (sequence, sampler)
        self._unread.append(row)

    @torch.inference_mode()
    def remove(self, sequence: Decoding) -> None:
        row = self._rows.pop(sequence)
        self._drop_cache(row)
        del self._samplers[row]
        self._set_aside.clear()

    @torch.inference_mode()
    def step(self, sequences: list[Decoding]) -> None:
        rows = [self._rows[each] for each in sequences]
        unread = [row for row in self._unread if row in rows]
        running = [row for row in rows if row not in unread]
        ready = [row for row in unread if row not in self._set_aside]
        if running and (self._has_just_read or not ready):
            self._has_just_read = False
            self._extend_all(running)
        elif unread:
            self._has_just_read = True
            self._read_some(ready or unread[:1])

    def _read_some(self, rows: list[Row]) -> None:
        """Read a chunk's worth of tokens. Short prompts of similar lengths share a pass."""
        left, groups, padding = self.chunk, list[list[Row]](), self._passes.prompt_padding
        for row in rows:
            if groups and _unread_tokens(row) > left:
                break
            left -= _unread_tokens(row)
            group = next((each for each in groups if _may_share(each, row, padding)), None)
            if group is None:
                groups.append([row])
            else:
                group.append(row)
        for group in groups:
            self._read(group)

    def _read(self, rows: list[Row]) -> None:
        logits = _attempt(self._passes.read, rows, self.chunk)
        if not isinstance(logits, Exception):
            for row in rows:
                self._unread.remove(row)
                self._set_aside.discard(row)
            if logits is None:  # The next step of the batch makes their first tokens.
                return
            if rows[0].cached < len(rows[0].tokens):
                self._unread += rows
            else:
                self._pick(rows, logits)
        elif len(rows) == 1:
            self._fail(rows[0], logits)
        else:
            for row in rows:
                self._read([row])

    def _extend_all(self, rows: list[Row]) -> None:
        # Only a batch with a row to extend moves on, so only such a batch must let a row go.
        for batch in [each for each in self._batches if any(row in rows for row in each.rows)]:
            for row in [each for each in batch.rows if each not in rows]:
                if _attempt(batch.remove, row, True):
                    self._read_again(row)
        for row in rows:
            if row.pasts and (error := _attempt(self._join, row)):
                self._fail(row, error)
        for batch in [each for each in self._batches if each.rows[0] in rows]:
            self._extend(batch)

    def _join(self, row: Row) -> None:
        """Add the row to a batch that it would not fill with padding, or else to a new one."""
        for batch in self._batches:
            rows = [*batch.rows, row]
            own, sources = [each.cached for each in rows], [len(each.source) for each in rows]
            padded = len(rows) * (max(own) + max(sources))
            if padded <= 1.5 * (sum(own) + sum(sources)) + self._free_padding:
                batch.add(row)
                return
        batch = self._passes.new_batch()
        batch.add(row)
        self._batches.append(batch)

    def _extend(self, batch: Batch) -> None:
        if error := _attempt(batch.prepare_step):
            self._fail(batch.rows[-1], error)
            return
        failed: list[tuple[Row, Exception]] = []
        parts = [slice(0, len(batch.rows))]
        while parts:
            part = parts.pop()
            logits = _attempt(self._passes.extend, batch, part)
            if not isinstance(logits, Exception):
                self._pick(batch.rows[part], logits)
            elif part.stop - part.start == 1:
                failed.append((batch.rows[part.start], logits))
            else:
                middle = (part.start + part.stop) // 2
                parts += [slice(middle, part.stop), slice(part.start, middle)]
        batch.finish_step()
        is_shared = len(batch.rows) > 1
        for row, error in reversed(failed):
            self._fail(row, error, is_shared)

    def _pick(self, rows: list[Row], logits: torch.Tensor) -> None:
        """With one axis, `logits` holds the best tokens, and no sampler reads it."""
        # On a CPU, NumPy's argmax is several times faster than torch's.
        values: Any = logits.numpy() if logits.is_cpu else logits
        best = values.argmax(-1) if logits.ndim > 1 else values
        for row, own, likeliest in zip(rows, logits, best.tolist()):
            sequence, sampler = self._samplers[row]
            try:
                row.tokens.append(sampler.pick(own, likeliest))
            except Exception as error:
                sequence.error = error

    def _fail(self, row: Row, error: Exception, is_shared: bool = False) -> None:
        """A row that lacks memory gives up its cache and waits, if another row holds some."""
        is_shared = is_shared or any(e.cached or e.pasts for e in self._samplers if e is not row)
        if is_shared and is_out_of_memory(error):
            self._read_again(row)
            self._set_aside.add(row)
        else:
            self._drop_cache(row)
            self._samplers[row][0].error = error

    def _read_again(self, row: Row) -> None:
        self._drop_cache(row)
        self._unread.append(row)

    def _drop_cache(self, row: Row) -> None:
        row.pasts, row.cached = [], 0
        if row in self._unread:
            self._unread.remove(row)
        for batch in self._batches:
            if row in batch.rows:
                batch.remove(row)
        self._batches = [batch for batch in self._batches if batch.rows]


def _unread_tokens(row: Row) -> int:
    return len(row.source) + len(row.tokens) - row.cached


def _may_share(group: list[Row], row: Row, prompt_padding: int) -> bool:
    rows = [*group, row]
    lengths = [_unread_tokens(each) for each in rows]
    is_fresh = not any(each.cached for each in rows)
    is_aligned = not row.source or len(row.tokens) == len(group[0].tokens)
    padding = len(rows) * max(lengths) - sum(lengths)
    return is_fresh and is_aligned and padding <= prompt_padding * len(group)


def _attempt(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return the function's result or its error. The error holds none of the pass's tensors."""
    try:
        return function(*arguments)
    except Exception as error:
        traceback.clear_frames(error.__traceback__)
        return error
