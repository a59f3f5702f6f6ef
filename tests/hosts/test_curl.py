"""curl commands as people type them, sent to handlers that take text, bytes and dicts."""

import gzip
import json
import shlex
import subprocess
from contextlib import ExitStack

import pytest

from support.servers import at_once, pack, serve, stock_torchserve

pytestmark = pytest.mark.slow

KINDS = ("str", "bytes", "dict")
HANDLER = """from surehand import Handler
class Echo(Handler):
    def predict(self, items: list[{}], times: int = 1):
        return items if times == 1 else [[item, times] for item in items]
"""
ENVELOPE, ECHOED = '{"instances": ["café = 1 & 2+2"]}\r\n', {"predictions": ["café = 1 & 2+2"]}
FILES = {
    **{name: ENVELOPE.encode(name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le")},
    "cp1252": ENVELOPE.encode("cp1252"),
    "gz": gzip.compress(ENVELOPE[:9].encode()) + gzip.compress(ENVELOPE[9:].encode()),
    "note": "café".encode("utf-16-le"),
    "plain-note": "tea".encode("utf-16-le"),
    "image": b"\xfb\xff\xbf",
    "large": bytes(9000),
    "object.json": b'{"a": 1}',
    "list.json": b'[{"a": 1}]',
    "lines.json": b'{"a": 1}\n{"a": 2}\n',
}
IMAGE = {"b64": "+/+/"}
JSON, GZIP = "-H 'Content-Type: application/json'", "-H 'Content-Encoding: gzip'"
OCTETS = "-H 'Content-Type: application/octet-stream'"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("curl")
    for name, content in FILES.items():
        (folder / name).write_bytes(content)
    for kind in KINDS:
        (folder / kind).mkdir()
        (folder / kind / "echo.py").write_text(HANDLER.format(kind))
    return folder


@pytest.fixture(scope="module", params=["kserve", "torchserve"])
def host(request):
    return request.param


@pytest.fixture(scope="module")
def curl(host, folder):
    with ExitStack() as stack:

        def start(kind):
            return stack.enter_context(serve(folder / kind / "echo.py", "--name", kind)).url

        if host == "kserve":
            urls = dict(zip(KINDS, at_once(start, KINDS)))
        else:
            for kind in KINDS:
                archive = pack(folder / kind / "echo.py", folder, "--no-trial", name=kind)
            properties = (folder / "config/config.properties").read_text()
            server = stack.enter_context(stock_torchserve(archive.parent, "dict", properties))
            urls = dict.fromkeys(KINDS, server.url)

        def curl(kind, arguments):
            command = ["curl", "-sS", "--noproxy", "*", "-w", "%{http_code}"]
            command += [*shlex.split(arguments), f"{urls[kind]}/predictions/{kind}"]
            output = subprocess.run(command, cwd=folder, capture_output=True, check=True).stdout
            return int(output[-3:]), json.loads(output[:-3])

        yield curl


@pytest.mark.parametrize(
    ("kind", "arguments", "answer"),
    [
        ("str", "-T utf-8", ECHOED),
        ("str", f"{JSON} -d @utf-8-sig", ECHOED),
        ("str", f"{JSON} --data-binary @utf-16", ECHOED),
        ("str", f"{JSON} --data-binary @utf-16-le", ECHOED),
        ("str", "-H 'Content-Type: application/json; charset=windows-1252' -d @cp1252", ECHOED),
        ("str", f"{JSON} {GZIP} --data-binary @gz", ECHOED),
        ("str", f"{OCTETS} --data-binary @utf-8", ECHOED),
        ("str", "-F data=@utf-16-le", ECHOED),
        ("str", "-F data=@note", "café"),
        ("str", "-F file=@note", "café"),
        ("str", "-d data=tea -d times=2", ["tea", 2]),
        ("str", f"""{JSON} -d '{{"inputs": "tea"}}'""", "tea"),
        ("str", "-F data=<plain-note", "tea"),
        ("str", "-H 'Content-Type: text/plain' --data-binary @note", "café"),
        ("str", f"{JSON} -d []", []),
        ("bytes", "-F data=@image", IMAGE),
        ("bytes", "-F file=@image", IMAGE),
        ("bytes", "-F file=@image -F times=2", [IMAGE, 2]),
        (
            "bytes",
            f"""{JSON} -d '{{"inputs": "+/+/", "parameters": {{"times": 2}}}}'""",
            [IMAGE, 2],
        ),
        ("bytes", f"""{JSON} -d '{{"data": "+/+/"}}'""", IMAGE),
        ("bytes", f"""{JSON} -d '[{{"image": {{"b64": "+/+/"}}}}]'""", [IMAGE]),
        ("bytes", "-T image", IMAGE),
        ("bytes", "--data-urlencode data=+/+/", IMAGE),
        ("bytes", "-F 'data=+/\n+/'", IMAGE),
        ("bytes", f"""{JSON} -d '["data:image/png;base64,+/\n+/"]'""", [IMAGE]),
        ("bytes", f"""{JSON} -d '["+/+/ +/+/"]'""", [{"b64": "+/+/+/+/"}]),
        ("dict", "-F data=@object.json", {"a": 1}),
        ("dict", "-F file=@image", {"file": IMAGE}),
        ("dict", f"""{JSON} -d '{{"inputs": "tea"}}'""", {"inputs": "tea"}),
        ("dict", f"{OCTETS} -d @object.json", {"a": 1}),
        ("dict", "-F a=@image -F b=@image -F c=1", {"a": IMAGE, "b": IMAGE, "c": "1"}),
    ],
)
def test_answered_as_the_clean_request_is(curl, kind, arguments, answer):
    assert curl(kind, arguments) == (200, answer)


@pytest.mark.parametrize(
    ("kind", "arguments", "advice"),
    [
        ("str", f"{JSON} -d @cp1252", "charset=windows-1252"),
        ("str", f"{JSON} -d \"'{{instances:[a]}}'\"", "cmd.exe"),
        ("str", f"{JSON} -d {{instances:[a]}}", "a shell may have removed them"),
        ("str", f"{JSON} --data-binary @gz", "Content-Encoding: gzip"),
        ("str", f"{JSON} {GZIP} -d @gz", "--data-binary"),
        ("str", f"{JSON} {GZIP} -d @utf-8", "leave Content-Encoding out"),
        ("str", f"{JSON} -F data=@utf-8", "let your client set Content-Type"),
        ("str", "-F text=hello", 'named "data"'),
        ("bytes", "-F file=@image -F language=en", 'unknown parameter "language"'),
        ("bytes", "-F a=@image -F b=@image", '"instances"'),
        ("bytes", "-F data=@large -F data=@image", '"instances"'),
        ("bytes", "-d data=aGk+", "--data-urlencode"),
        ("dict", "-F data=@list.json", "Content-Type: application/json"),
        ("dict", "-F data=@lines.json", "put several in a list"),
    ],
)
def test_a_refusal_says_what_to_change(curl, kind, arguments, advice):
    status, body = curl(kind, arguments)
    assert status == 400
    assert advice in body["error"]


@pytest.mark.parametrize(
    ("kind", "arguments", "answer", "header"),
    [
        ("str", "-d @utf-8", ECHOED, "application/json"),
        ("str", "--data-binary @utf-16", ECHOED, "application/json"),
        ("str", "-d '\"a=b\"'", "a=b", "application/json"),
        ("str", "-d hello", "hello", "text/plain"),
        ("str", "-d []", [], "application/json"),
        ("bytes", "--data-binary @image", IMAGE, "application/octet-stream"),
        ("dict", "-d @object.json", {"a": 1}, "application/json"),
    ],
)
def test_with_no_content_type(curl, host, kind, arguments, answer, header):
    status, body = curl(kind, arguments)
    if host == "kserve":
        assert (status, body) == (200, answer)
    else:
        assert status == 400
        assert header in body["error"]
