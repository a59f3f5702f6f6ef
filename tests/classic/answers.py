"""Sending a request exactly as written, and what of its answer is compared."""

import re
from contextlib import closing
from http.client import HTTPConnection
from typing import NamedTuple

from support.servers import at_once


class Answer(NamedTuple):
    status: int
    phrase: str
    headers: object
    body: bytes


def send(server, call):
    """With no header but the call's own and one fixed Host, so that both handlers see the same."""
    url = server.management_url if call.management else server.url
    chunked = isinstance(call.body, list)
    headers = [("Host", "model"), *call.headers]
    if call.type:
        headers.append(("Content-Type", call.type))
    if call.body is not None:
        length = ("Content-Length", str(len(call.body)))
        headers.append(("Transfer-Encoding", "chunked") if chunked else length)
    with closing(HTTPConnection(url.removeprefix("http://"), timeout=60)) as connection:
        connection.putrequest(call.method, call.path, skip_host=True, skip_accept_encoding=True)
        for name, value in headers:
            connection.putheader(name, value)
        connection.endheaders(call.body, encode_chunked=chunked)
        response = connection.getresponse()
        return Answer(response.status, response.reason, response.headers, response.read())


_UUID = re.compile(rb"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_OF_A_WORKER = re.compile(rb'("(?:id|pid|startTime|memoryUsage)": "?)[^",\n]+')
# The headers that these handlers set. The others are each server's own.
_HEADERS = ("content-type", "x-own", "location")


def comparable(call, answer):
    body = _UUID.sub(b"UUID", answer.body)
    if call.management:
        body = _OF_A_WORKER.sub(rb"\1*", body)
    return answer.status, {name: answer.headers.get_all(name) for name in _HEADERS}, body


def assert_same(pair, call):
    """Gives the status that both answered with."""
    theirs, ours = at_once(lambda server: comparable(call, send(server, call)), pair)
    assert ours == theirs, (
        f"\n{call!r:.600}\nTorchServe: {theirs!r:.2500}\nsurehand: {ours!r:.2500}"
    )
    return ours[0]
