"""`continuousBatching`: each call of a classic handler is one step of all its open requests."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from surehand.classic.answers import HAS_MORE
from surehand.classic.piece_socket import PieceSocket
from surehand.classic.requests import Item, Piece, new_request_id
from surehand.core.engine.stepper import Stepper
from surehand.core.pieces import Answered

_MAX_FAILED_IDS = 4096


@dataclass
class _OpenRequest:
    item: Item
    envelope: str


class ContinuousStepper(Stepper):
    # A handler may free what it holds for any request that is missing from a call.
    needs_every_item = True

    def __init__(self, call: Callable[[list[Item], str], list[Piece]], socket: PieceSocket) -> None:
        self._call = call
        self._socket = socket
        self._failed_ids: deque[str] = deque(maxlen=_MAX_FAILED_IDS)

    def start(self, value: Item, parameters: Mapping[str, Any]) -> _OpenRequest:
        if value.request_id in self._failed_ids:
            # Under its old id, the handler would go on from a step whose piece was never sent.
            value = value._replace(request_id=new_request_id())
        return _OpenRequest(value, parameters.get("envelope", ""))

    def step(self, states: list[_OpenRequest]) -> Sequence[Any]:
        try:
            pieces = self._call([state.item for state in states], states[0].envelope)
        except BaseException:
            self._failed_ids.extend(state.item.request_id for state in states)
            raise
        return [self._result(state, row, pieces[row]) for row, state in enumerate(states)]

    def release(self, state: _OpenRequest) -> None:
        self._socket.forget(state.item.request_id)

    def _result(self, state: _OpenRequest, row: int, piece: Piece) -> Any:
        request_id = state.item.request_id
        if piece[2].get(HAS_MORE, "false") == "false" or self._socket.has_failed(request_id):
            return Answered(answer=self._socket.answer(request_id, piece))
        state.item = state.item._replace(fields=[])  # Only the first step has the body.
        return self._socket.add(request_id, row, piece)
