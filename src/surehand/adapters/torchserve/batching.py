"""TorchServe's two ways of calling a worker, and when each lets a response's bytes go out."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import Any, Callable, Union

from surehand.adapters.torchserve.reply import Reply
from surehand.adapters.torchserve.wire import MAX_MESSAGE_BYTES, TorchServeRequest
from surehand.core.engine.engine import Engine
from surehand.core.errors import CallerLeft

_CALL_SECONDS = 0.05  # With continuous batching, new requests can join at least this often.
_IDLE_SECONDS = 0.002


class WholeBatches:
    """By default one call answers a whole batch. Events go out as intermediate responses.

    No response ends before the batch does. TorchServe would still count it as part of the batch,
    and after a crash would write an error to a connection that has moved on to another request.
    """

    def __init__(self, on_end: Callable[[Reply], None]) -> None:
        self._on_end = on_end

    def replies(self, batch: list[dict[str, Any]], context: Any) -> list[Reply]:
        return [Reply(TorchServeRequest(row, context, index)) for index, row in enumerate(batch)]

    def run(self, engine: Engine, replies: Sequence[Reply], context: Any, cutoff: float) -> None:
        streams = {at: each for at, each in enumerate(replies) if each.request.asks_events}
        for _ in engine.steps([each.job for each in replies if each.job], cutoff):
            if streams:
                self._send_events(streams, context)

    def respond(self, replies: Sequence[Reply], context: Any) -> list[bytes]:
        bodies, can_split = [], bool(getattr(context, "cl_socket", None))
        for index, reply in enumerate(replies):
            reply.collect()
            _set_head(reply, context, index)
            while can_split and reply.unsent_bytes > (0 if reply.is_stream else MAX_MESSAGE_BYTES):
                _send_intermediate({index: reply.take()}, context)
            bodies.append(reply.take(None))
            self._on_end(reply)
        for reply in replies:
            reply.close()
        return bodies

    def _send_events(self, streams: Mapping[int, Reply], context: Any) -> None:
        begun = {}
        for index, reply in streams.items():
            reply.collect()
            if reply.is_stream:
                begun[index] = reply
                if not context.get_response_headers(index):
                    _set_head(reply, context, index)
        while parts := {at: each.take() for at, each in begun.items() if each.unsent_bytes}:
            _send_intermediate(parts, context)
        for reply in begun.values():
            if reply.has_ended:
                self._on_end(reply)


class ContinuousBatches:
    """With `continuousBatching`, each call has all open requests, and may send one message.

    TorchServe adds requests between calls, and drops a stream whose caller has left. But it makes
    no call while another of the model's workers is idle, so only a sole worker may leave a request
    for the next call.
    """

    def __init__(self, on_end: Callable[[Reply], None], is_sole_worker: bool) -> None:
        self._on_end = on_end
        self._is_sole_worker = is_sole_worker
        self._open: dict[str, Reply] = {}
        self._submitted: set[Reply] = set()
        self._begun: set[Reply] = set()

    def replies(self, batch: list[dict[str, Any]], context: Any) -> list[Reply]:
        ids = [context.request_ids[index] for index in range(len(batch))]
        for gone in [self._open[each] for each in self._open.keys() - set(ids)]:
            gone.fail(CallerLeft())
            self._close(gone)
        for index, (request_id, row) in enumerate(zip(ids, batch)):
            if request_id not in self._open:
                self._open[request_id] = Reply(TorchServeRequest(row, context, index))
        return [self._open[each] for each in ids]

    def run(self, engine: Engine, replies: Sequence[Reply], context: Any, cutoff: float) -> None:
        running = [each for each in replies if each.job and not each.has_ended]
        jobs = [each.job for each in running if each.job and each not in self._submitted]
        self._submitted.update(running)
        if not self._is_sole_worker:
            for _ in engine.steps(jobs, cutoff):
                _collect(running)
            _collect(running)
            return
        for job in jobs:
            engine.submit(job)
        return_at = time.monotonic() + _CALL_SECONDS
        # Bytes that did not fit in the last message go out first, so that they cannot pile up.
        while not any(each.unsent_bytes or each.has_ended for each in replies):
            if not engine.has_work:
                time.sleep(_IDLE_SECONDS)  # Every job waits for an async hook.
            engine.step()
            _collect(running)
            if time.monotonic() >= return_at:
                return

    def respond(self, replies: Sequence[Reply], context: Any) -> list[bytes]:
        bodies, criteria = [], []
        for index, reply in enumerate(replies):
            bodies.append(reply.take())
            is_first = reply not in self._begun
            # What continues another worker's stream must not be sent as one plain response.
            has_more = not reply.has_ended or reply.unsent_bytes or (is_first and reply.is_retry)
            is_last = None if is_first and not has_more else not has_more
            criteria.append(lambda _, is_last=is_last: is_last)
            if not reply.head:
                # The worker encodes a response for each id here, and TorchServe keeps the others.
                del context.request_ids[index]
                continue
            if is_first:
                self._begun.add(reply)
                _set_head(reply, context, index)
            if not has_more:
                self._close(reply)
        context.stopping_criteria = criteria
        return bodies

    def _close(self, reply: Reply) -> None:
        del self._open[reply.request.stats.id]
        self._submitted.discard(reply)
        self._begun.discard(reply)
        self._on_end(reply)
        reply.close()


Batches = Union[WholeBatches, ContinuousBatches]


def _collect(replies: Sequence[Reply]) -> None:
    for reply in replies:
        reply.collect()


def _set_head(reply: Reply, context: Any, index: int) -> None:
    assert reply.head
    reply.request.set_head(reply.head, context, index)


def _send_intermediate(parts: Mapping[int, bytes], context: Any) -> None:
    from ts.protocol.otf_message_handler import create_predict_response

    request_ids = {index: context.request_ids[index] for index in parts}
    context.cl_socket.sendall(create_predict_response(parts, request_ids, "", 200, context, True))
