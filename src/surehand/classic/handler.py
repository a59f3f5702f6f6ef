"""Running a classic handler inside a surehand handler, each of whose items is a whole request."""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import ts
from ts.context import Context, RequestProcessor
from ts.utils.util import PredictionException, get_yaml_config

from surehand.classic import entry_point
from surehand.classic.answers import HAS_MORE, piece_of
from surehand.classic.continuous import ContinuousStepper
from surehand.classic.metrics import ContextMetrics
from surehand.classic.piece_socket import PieceSocket
from surehand.classic.requests import Item, Piece
from surehand.core.devices.resources import is_out_of_memory
from surehand.core.engine.piece_sender import PieceSender, connect_sender
from surehand.core.engine.stepper import Stepper, stepper_of
from surehand.core.errors import ModelFailed
from surehand.core.logs import logger, share_with_libraries
from surehand.handler import Handler
from surehand.torchserve_files.members import MANIFEST
from surehand.torchserve_files.registration import Registration


class ClassicHandler(Handler):
    max_batch_size = 1

    def __init__(self, name: str, registration: Registration) -> None:
        self._name = name
        self._registration = registration
        self.is_continuous = registration.is_continuous
        self.socket = PieceSocket()

    def load(self, model_dir: Path, device: str) -> None:
        registration = self._registration
        file = model_dir / MANIFEST  # With default_service_handler, an archive needs none.
        # TorchServe's worker gives the handler the manifest as plain `json` reads it.
        manifest = json.loads(file.read_bytes()) if file.exists() else None
        config_file = manifest and manifest.get("model", {}).get("configFile")
        self._context = Context(
            self._name,
            str(model_dir),
            manifest,
            registration.batch_size,
            int(device.partition(":")[2] or 0) if device.startswith("cuda") else None,
            ts.__version__,
            registration.limits_image_pixels,
            ContextMetrics(self._name, registration.metrics_config),
            get_yaml_config(model_dir / config_file) if config_file else {},
        )
        share_with_libraries()
        handle = entry_point.initialize(registration.handler, model_dir, self._context)
        torch = sys.modules.get("torch")
        self._wants_gradients = not torch or torch.is_grad_enabled()
        envelopes = {registration.envelope_on(is_v2=each) for each in (False, True)}
        self._entry_points = {name: entry_point.with_envelope(handle, name) for name in envelopes}

    def predict(self, requests: list[Any], envelope: str = "", kind: str = "") -> list[Any]:
        """On an exception, the engine halves the chunk until the failing request runs alone."""
        try:
            pieces = self.call(requests, envelope)
            if any(headers.get(HAS_MORE) == "true" for _, _, headers in pieces):
                raise ModelFailed(
                    "the handler's stopping_criteria ask for another step. "
                    "Set continuousBatching: true in its model-config.yaml"
                )
            return [self.socket.answer(each[0], last) for each, last in zip(requests, pieces)]
        finally:
            self.socket.forget_all()

    def call(self, requests: list[Item], envelope: str) -> list[Piece]:
        """Call the handler once, and return what it returned for each request."""
        try:
            return self._answer(requests, self._entry_points[envelope])
        except PredictionException as error:
            if len(requests) > 1:
                raise
            logger.error("The handler refused a request.", exc_info=True)
            return [self.socket.refusal(requests[0].request_id, error.error_code, error.message)]
        except Exception as error:
            if "CUDA" not in str(error) or is_out_of_memory(error):
                raise
            # The front end chooses a status by this word, and is not told the exception's text.
            raise ModelFailed("the handler raised a CUDA error") from error

    def _answer(self, requests: list[Item], handle: entry_point.EntryPoint) -> list[Piece]:
        context, rows, started = self._context, [], time.monotonic()
        context.request_ids, context.request_processor, context.cl_socket = {}, [], self.socket
        context.metrics.request_ids = context.request_ids
        for index, (request_id, headers, fields) in enumerate(requests):
            rows.append({name: self._decode(kind, content) for name, kind, content in fields})
            described = {name: {"content-type": kind} for name, kind, _ in fields}
            context.request_ids[index] = request_id
            context.request_processor.append(RequestProcessor({**described, **headers}))
        with self._own_gradients(), self.socket.open([each[0] for each in requests]):
            answers = handle(rows, context)
        if not isinstance(answers, list):
            raise PredictionException("Invalid model predict output", 503)
        if len(answers) != len(requests):
            raise PredictionException("number of batch response mismatched", 503)
        context.metrics.add_time("PredictionTime", round((time.monotonic() - started) * 1000, 2))
        return [self._piece(index, answer) for index, answer in enumerate(answers)]

    @contextmanager
    def _own_gradients(self) -> Iterator[None]:
        """The engine turns gradients off, but explanations need them, so the handler decides."""
        if not (torch := sys.modules.get("torch")):
            yield
            return
        with torch.inference_mode(False):
            torch.set_grad_enabled(self._wants_gradients)
            yield
            self._wants_gradients = torch.is_grad_enabled()

    def _decode(self, content_type: str, content: bytes) -> Any:
        if self._registration.decodes_input:
            with suppress(ValueError, RecursionError):
                if content_type == "application/json":
                    return json.loads(content.decode())
                if content_type.startswith("text"):
                    return content.decode()
        return bytearray(content)

    def _piece(self, index: int, answer: Any) -> Piece:
        """The header that says whether more pieces follow is set as TorchServe's worker sets it."""
        context = self._context
        if context.stopping_criteria:
            if (has_ended := context.stopping_criteria[index](answer)) is not None:
                context.set_response_header(index, HAS_MORE, "false" if has_ended else "true")
        elif context.get_response_headers(index).get(HAS_MORE) == "true":
            context.set_response_header(index, HAS_MORE, "false")
        status, _ = context.get_response_status(index)
        return piece_of(answer, status, context.get_response_headers(index))


@connect_sender.register
def _connect(handler: ClassicHandler, sender: PieceSender) -> bool:
    handler.socket.sender = sender
    return True


@stepper_of.register
def _stepper(handler: ClassicHandler) -> Stepper | None:
    return ContinuousStepper(handler.call, handler.socket) if handler.is_continuous else None
