"""Running a classic handler inside a surehand handler, each of whose items is a whole request."""

from __future__ import annotations

import io
import json
import re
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
from surehand.classic.metrics import ContextMetrics
from surehand.classic.replies import failure
from surehand.core.devices.resources import is_out_of_memory
from surehand.core.errors import ModelFailed, WorkerDied, summarize
from surehand.core.logs import logger, share_with_libraries
from surehand.handler import Handler
from surehand.torchserve_files.members import MANIFEST
from surehand.torchserve_files.registration import Registration

_HEADER = re.compile(r"[\w!#$%&'*+.^`|~-]+: [\t -~\xa0-\xff]*", re.ASCII)
_SERVERS_OWN_HEADERS = ("content-length", "transfer-encoding", "connection")
_WITHOUT_BODY = (204, 205, 304)


class ClassicHandler(Handler):
    max_batch_size = 1

    def __init__(self, name: str, registration: Registration) -> None:
        self._name = name
        self._registration = registration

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
            return self._answer(requests, self._entry_points[envelope])
        except PredictionException as error:
            if len(requests) > 1:
                raise
            logger.error("The handler refused a request.", exc_info=True)
            status = _status(error.error_code)
            response = failure(507 if status == 413 else status, str(error.message))
            return [(response.body, response.status, response.headers)]
        except Exception as error:
            if "CUDA" not in str(error) or is_out_of_memory(error):
                raise
            # The front end chooses a status by this word, and is not told the exception's text.
            raise ModelFailed("the handler raised a CUDA error") from error

    def _answer(self, requests: list[Any], handle: entry_point.EntryPoint) -> list[Any]:
        context, rows, started = self._context, [], time.monotonic()
        context.request_ids, context.request_processor, context.cl_socket = {}, [], None
        context.metrics.request_ids = context.request_ids
        for index, (request_id, headers, fields) in enumerate(requests):
            rows.append({name: self._decode(kind, content) for name, kind, content in fields})
            described = {name: {"content-type": kind} for name, kind, _ in fields}
            context.request_ids[index] = request_id
            context.request_processor.append(RequestProcessor({**described, **headers}))
        with self._own_gradients():
            answers = handle(rows, context)
        if not isinstance(answers, list):
            raise PredictionException("Invalid model predict output", 503)
        if len(answers) != len(requests):
            raise PredictionException("number of batch response mismatched", 503)
        context.metrics.add_time("PredictionTime", round((time.monotonic() - started) * 1000, 2))
        return [self._reply(index, answer) for index, answer in enumerate(answers)]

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

    def _reply(self, index: int, answer: Any) -> tuple[bytes, int, dict[str, str]]:
        status, _ = self._context.get_response_status(index)
        try:
            status, body = _status(200 if status is None else status), _encode(answer)
            headers = _headers(self._context.get_response_headers(index))
        except (ValueError, RecursionError) as error:
            # TorchServe's worker dies on such an answer, and its clients may rely on that 500.
            raise WorkerDied(f"the handler's answer cannot be sent: {summarize(error)}") from error
        return b"" if status in _WITHOUT_BODY else body, status, headers


def _status(code: Any) -> int:
    if isinstance(code, int) and 200 <= code <= 599:
        return int(code)
    raise WorkerDied(f"the handler chose the status {code!r}. Use one from 200 to 599")


def _headers(given: dict[Any, Any]) -> dict[str, str]:
    for name, value in given.items():
        if not isinstance(value, str) or not _HEADER.fullmatch(f"{name}: {value}"):
            raise ValueError(f"the header {name!r} is not one line of Latin-1 text")
    lowered = {name.lower(): value.strip() for name, value in given.items()}
    return {name: value for name, value in lowered.items() if name not in _SERVERS_OWN_HEADERS}


def _encode(answer: Any) -> bytes:
    if isinstance(answer, (bytes, bytearray)):
        return bytes(answer)
    if isinstance(answer, str):
        return answer.encode()
    torch = sys.modules.get("torch")
    if torch and isinstance(answer, torch.Tensor):
        saved = io.BytesIO()
        torch.save(answer, saved)
        return saved.getvalue()
    try:
        return json.dumps(answer, indent=2).encode()
    except TypeError as error:
        raise PredictionException("Unsupported model output data type.", 503) from error
