"""`surehand.call` on a server whose workers can reach another model only over HTTP."""

from __future__ import annotations

import asyncio
import http.client
import json
import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from typing import Any

from surehand.core.engine.model_calls import check_no_cycle
from surehand.core.engine.scheduler import Job
from surehand.core.errors import CallFailed, RequestError, UnknownModel, shorten
from surehand.core.protocol.messages import JSON, dump_json
from surehand.core.settings import Settings
from surehand.core.telemetry import ID_HEADER

_CALLERS_HEADER = "x-surehand-callers"
# A handler may take the name from a request, so it must not be able to reach another route.
_MODEL = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
# These describe the first request's own body and connection.
_NOT_PASSED_ON = re.compile(
    "content-(type|length|encoding|md5)|accept(-encoding)?|inference-.*|proxy-.*|"
    "host|connection|keep-alive|transfer-encoding|te|trailer|upgrade|expect"
)


class HttpCalls:
    def __init__(self, own_name: str, settings: Settings) -> None:
        self._own_name = own_name
        self._url = settings.call_url
        self._threads = ThreadPoolExecutor(settings.max_concurrency, "call")

    async def __call__(
        self, job: Job, model: str, items: list[Any], parameters: dict[str, Any]
    ) -> bytes:
        if not self._url:
            raise CallFailed(
                "this server does not tell a worker its address. Give it as the setting call_url"
            )
        if not _MODEL.fullmatch(model):
            raise UnknownModel("no model can have that name")
        given = job.stats.request_headers
        callers = [*given.get(_CALLERS_HEADER, "").split(), self._own_name]
        check_no_cycle(callers, model.partition("/")[0])
        headers = {name: text for name, text in given.items() if not _NOT_PASSED_ON.fullmatch(name)}
        headers.update(
            {"content-type": JSON, ID_HEADER: job.stats.id, _CALLERS_HEADER: " ".join(callers)}
        )
        body = dump_json({"instances": items, "parameters": parameters})
        scheme, _, address = self._url.partition("://")
        kind = http.client.HTTPSConnection if scheme == "https" else http.client.HTTPConnection
        # The engine fails the job at its deadline, so this timeout only frees the thread.
        connection = kind(address, timeout=max(job.deadline - time.monotonic(), 0) + 1)
        try:
            return await asyncio.get_running_loop().run_in_executor(
                self._threads, _post, connection, f"/predictions/{model}", body, headers
            )
        except asyncio.CancelledError:
            with suppress(OSError, AttributeError):  # It may have no socket yet, or any more.
                connection.sock.shutdown(socket.SHUT_RDWR)
            raise


def _post(
    connection: http.client.HTTPConnection, path: str, body: bytes, headers: dict[str, str]
) -> bytes:
    try:
        with closing(connection):
            connection.request("POST", path, body, headers)
            response = connection.getresponse()
            content = response.read()
    except (OSError, http.client.HTTPException) as error:
        problem = f"the server at call_url did not answer ({type(error).__name__})"
        raise CallFailed(f"{problem}. Check that setting", status=502) from error
    with suppress(ValueError, KeyError, TypeError):
        document = json.loads(content)
        if response.status == 200:
            return dump_json(document["predictions"])
        # The server's own errors have no such keys.
        raise RequestError(document["error"], status=response.status, code=document["code"])
    if response.status == 404:
        raise UnknownModel("the server at call_url has no such model")
    text = shorten(" ".join(content[:1000].decode(errors="replace").split()), 300)
    raise CallFailed(f"the server at call_url answered {response.status}: {text}", status=502)
