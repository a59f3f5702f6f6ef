"""The requests that both servers get, byte for byte."""

import json
from typing import NamedTuple

from classic.stores import MAX_BYTES

JSON = "application/json"
FORM = "application/x-www-form-urlencoded"
MULTIPART = "multipart/form-data; boundary=cut"


class Call(NamedTuple):
    path: str
    body: object = None
    """Bytes; a list of bytes, which goes in chunks; or None, which sends no Content-Length."""
    type: object = None
    method: str = "POST"
    headers: tuple = ()
    management: bool = False


def as_json(path, value, **how):
    return Call(path, json.dumps(value).encode(), JSON, **how)


def get(path, **how):
    return Call(path, method="GET", **how)


def part(name, value, filename=None, type=None):
    head = f'Content-Disposition: form-data; name="{name}"'
    head += "" if filename is None else f'; filename="{filename}"'
    head += f"\r\nContent-Type: {type}" if type else ""
    return f"--cut\r\n{head}\r\n\r\n".encode() + value + b"\r\n"


def lone_part(disposition, *headers):
    head = "\r\n".join([f"Content-Disposition: form-data; {disposition}", *headers])
    return parts(f"--cut\r\n{head}\r\n\r\n[1]\r\n".encode()), MULTIPART


def parts(*each):
    return b"".join(each) + b"--cut--\r\n"


BINARY = bytes(range(0, 256, 15)) + b"\r\n--cu\r\n"
BODIES = {
    "json object": (b'{"a": [1, 2.5, "\xc3\xa9"]}', JSON),
    "json string": (b'"text"', JSON),
    "json null": (b"null", JSON),
    "json nan and surrogate": (b'[NaN, "\\ud800", 1e999, 123456789012345678901234567890]', JSON),
    "json malformed": (b'{"a": ', JSON),
    "json empty": (b"", JSON),
    "json with bom": (b'\xef\xbb\xbf{"a": 1}', JSON),
    "json not utf-8": (b'"\xe9"', JSON),
    "json with charset": (b'{"a": 1}', "application/json; charset=utf-8"),
    "json with tight charset": (b'{"a": 1}', "application/json;charset=UTF-8"),
    "json with space before charset": (b'{"a": 1}', "application/json ; charset=utf-8"),
    "json in odd case": (b'{"a": 1}', "Application/JSON"),
    "json suffix": (b'{"a": 1}', "application/ld+json"),
    "json lines": (b'{"a": 1}', "application/jsonlines"),
    "json in chunks": ([b'{"a"', b": 1}"], JSON),
    "text": ("héllo ✓\r\n".encode(), "text/plain"),
    "text empty": (b"", "text/plain"),
    "text in latin-1": (b"h\xe9llo", "text/plain; charset=iso-8859-1"),
    "text csv": (b"a,b\n1,2\n", "text/csv"),
    "text in odd case": (b"hello", "Text/Plain"),
    "binary": (BINARY, "application/octet-stream"),
    "binary image": (BINARY, "image/png"),
    "binary without a type": (BINARY, None),
    "empty without a type": (b"", None),
    "no body": (None, None),
    "form": (b"data=a+b", FORM),
    "form of several": (b"b=%C3%A9&a=%ff%00&c=", FORM),
    "form with charset": (b"data=%C3%A9", FORM + "; charset=utf-8"),
    "form in latin-1": (b"data=%E9", FORM + "; charset=iso-8859-1"),
    "form in odd case": (b"data=a", FORM.upper()),
    "form with raw utf-8": ("data=é&é=1".encode(), FORM),
    "form with escaped name": (b"a+b%21=1", FORM),
    "form with repeated name": (b"data=1&other=2&data=3", FORM),
    "form with names in two cases": (b"data=1&Data=2", FORM),
    "form with bad escape": (b"data=100%zz", FORM),
    "form with cut escape": (b"data=100%", FORM),
    "form with bad escape in name": (b"%zz=1", FORM),
    "form without equals": (b"hello", FORM),
    "form with bare names": (b"a&b=1&c", FORM),
    "form with empty name": (b"=1", FORM),
    "form with empty pairs": (b"&a=1&&b=2&", FORM),
    "form with two equals": (b"a=b=c;d=e", FORM),
    "form with line end": (b"a=1\r\n", FORM),
    "form with two lines": (b"a=1\nb=2", FORM),
    "form empty": (b"", FORM),
    "form that is json": (b'{"a":1}', FORM),
    "form that is json with equals": (b'{"a":"x=y"}', FORM),
    "form named like a header": (b"explain=True&url_path=x&Host=y", FORM),
    "multipart field": (parts(part("data", b"plain")), MULTIPART),
    "multipart typed field": (parts(part("data", b'{"a": 1}', type=JSON)), MULTIPART),
    "multipart empty field": (parts(part("data", b"")), MULTIPART),
    "multipart binary field": (parts(part("data", BINARY)), MULTIPART),
    "multipart file": (parts(part("data", BINARY, "a.png", "image/png")), MULTIPART),
    "multipart untyped file": (parts(part("data", b"words", "a.txt")), MULTIPART),
    "multipart nameless file": (parts(part("data", b"words", "", "text/plain")), MULTIPART),
    "multipart empty file": (parts(part("data", b"", "a.txt", "text/plain")), MULTIPART),
    "multipart json file": (parts(part("data", b'{"a": 1}', "a.json", JSON)), MULTIPART),
    "multipart bad json file": (parts(part("data", b"{", "a.json", JSON)), MULTIPART),
    "multipart text file with charset": (
        parts(part("data", "é".encode(), "a.txt", "text/plain; charset=utf-8")),
        MULTIPART,
    ),
    "multipart of several": (
        parts(part("z", b"1"), part("é", b"2", "é.txt", "text/plain"), part("z", b"3")),
        MULTIPART,
    ),
    "multipart with quoted boundary": (
        parts(part("data", b"1")),
        'multipart/form-data; boundary="cut"',
    ),
    "multipart with charset": (parts(part("data", b"1")), MULTIPART + "; charset=utf-8"),
    "multipart in odd case": (parts(part("data", b"1")), "Multipart/Form-Data; Boundary=cut"),
    "multipart with bare line feeds": (parts(part("a", b"1")).replace(b"\r", b""), MULTIPART),
    "multipart as from .NET": lone_part(
        "name=data; filename=a; filename*=utf-8''a", f"Content-Type: {JSON}; charset=utf-8"
    ),
    "multipart as from OkHttp": lone_part('name="data"', "Content-Length: 3"),
    "multipart as from Java": lone_part(
        'name="data"; filename="a"', "Content-Type: image/png", "Content-Transfer-Encoding: binary"
    ),
    "multipart without a last line end": (parts(part("data", b"1"))[:-2], MULTIPART),
    "multipart name with marks": (parts(part("a:b,c=d;e", b"1")), MULTIPART),
    "multipart with an encoded file name": (
        parts(part("a", b"1", "f", "text/plain")).replace(b'filename="f"', b"filename*=utf-8''f"),
        MULTIPART,
    ),
    "multipart without parts": (parts(), MULTIPART),
    "multipart empty": (b"", MULTIPART),
    "multipart cut short": (part("a", b"1") + part("b", b"2")[:-2], MULTIPART),
    "multipart without boundary": (parts(part("data", b"1")), "multipart/form-data"),
    "multipart with another boundary": (parts(part("data", b"1")), MULTIPART + "x"),
    "multipart mixed": (parts(part("data", b"1")), "multipart/mixed; boundary=cut"),
    "oversized": (b"x" * (MAX_BYTES + 1), "text/plain"),
}

ROUTES = """
    /predictions/echo /predictions/echo/ /predictions/echo/1.0 /predictions/echo/1.0/a/b%20c
    /predictions/echo?a=1 /predictions/%65cho /explanations/echo /explanations/echo/1.0
    /v1/models/echo:predict /v1/models/echo:explain /v1/models/echo:predict?a=1
    /v2/models/echo/infer /v2/models/echo/explain
    /invocations?model_name=echo /invocations?model_name=echo&a=1&a=2&b=%C3%A9+&body=query
    /models/echo/invoke /models/echo/invoke?a=1 /echo/predict /echo/predict?a=1
    /predictions/greeter /predictions/greeter/1.0 /predictions/greeter/2.0 /predictions/hello
    /predictions/hello/2.0 /v1/models/greeter:predict
""".split()  # noqa: SIM905
WRONG_ROUTES = """
    /predictions/absent /predictions/unlisted /predictions/Echo /predictions/absent/1.0
    /predictions/echo/9.9 /predictions/echo/1 /predictions/hello/1.0 /predictions /predictions/
    /explanations/absent /v1/models/absent:predict /v2/models/absent/infer /v1/models/echo:other
    /invocations /invocations?model_name=absent /models/absent/invoke /absent/predict /nowhere
""".split()  # noqa: SIM905
MANAGEMENT = """
    /models /models/ /models?limit=2 /models?limit=2&next_page_token=2 /models?next_page_token=99
    /models?limit=0 /models?limit=x /models?limit=1000 /models?next_page_token=-1
    /models/echo /models/scripted /models/eager /models/batcher /models/metered /models/hello
    /models/greeter /models/greeter/1.0 /models/greeter/2.0 /models/greeter/all
    /models/greeter/9.9 /models/absent /models/absent/all /models/echo?customized=false
    /models/scripted?customized=true /models/greeter/1.0?customized=true
    /models/moody?customized=true
""".split()  # noqa: SIM905

ORDERS = {
    "text": {"answer": "héllo"},
    "empty text": {"answer": ""},
    "dict": {"answer": {"é": [1, 2.5, None, True], "lone": "\ud800", "empty": {}}},
    "number": {"answer": 3},
    "none": {"answer": None},
    **{kind: {"make": kind} for kind in ("bytes", "bytearray", "nan", "tuple", "number keys")},
    **{kind: {"make": kind} for kind in ("set", "nested bytes")},
    "initialized once": {"show": "loads"},
    "largest answer": {"size": MAX_BYTES},
    "content type": {"type": "text/csv; charset=latin-1", "answer": "a,b"},
    "bare text content type": {"type": "text/plain"},
    "json content type": {"type": JSON, "answer": {"a": 1}},
    "headers": {"headers": {"X-Own": "yes", "Location": "/there"}},
    "content type as a header": {"headers": {"Content-Type": "image/png"}},
    "own cache control": {"headers": {"Cache-Control": "max-age=5"}},
    "status 201": {"status": [201, "Made"], "answer": {"id": 1}},
    "status 204": {"status": [204, ""], "answer": ""},
    "status 400": {"status": [400, "Not like that"], "type": JSON, "answer": {"error": "bad"}},
    "status 404 without a phrase": {"status": [404]},
    "status 503": {"status": [503, "Later"]},
    "status 599": {"status": [599, "Odd"]},
    "status for all": {"all": [409, "Conflict"]},
    **{f"raises {kind}": {"raise": kind} for kind in ("value", "cuda", "memory", "default")},
    "refuses with 422": {"refuse": ['No "such" <thing> & é', 422]},
    "refuses with 413": {"refuse": ["Too large", 413]},
    "refuses with 599": {"refuse": ["Odd", 599]},
    "refuses after setting a type": {"type": "text/csv", "refuse": ["No", 400]},
    "too few answers": {"whole": []},
    "too many answers": {"whole": [1, 2]},
    "no list": {"whole": {"a": 1}},
    "nothing": {"whole": None},
}
DEADLY_ORDERS = {
    "segfault": {"die": "segfault"},
    "timeout": {"die": "hang"},
    "lone surrogate": {"make": "surrogate"},
    "circle": {"make": "circle"},
    "header that is no text": {"headers": {"X-Own": 1}},
    "header with a line break": {"headers": {"X-Own": "a\r\nLocation: /there"}},
}

ECHO = "/predictions/echo"
CALLS = {
    "ping": get("/ping"),
    "ping with a slash": get("/ping/"),
    "head": Call(ECHO, method="HEAD"),
    "empty name": as_json("/predictions//echo", 1),
    "empty name in the query": as_json("/invocations?model_name=", 1),
    "description with headers": get("/models/echo?customized=TRUE", management=True),
    "description of all": get("/models/echo/all?customized=true", management=True),
    "ping by post": Call("/ping", b""),
    "context": get(ECHO, headers=(("X-Show", "context"),)),
    "headers": get(
        ECHO,
        headers=(("x-lower", "a"), ("X-UPPER", "b c"), ("X-Twice", "1"), ("X-Twice", "2")),
    ),
    "header in latin-1": get(ECHO, headers=(("X-Name", "\xe9"), ("X-Empty", ""))),
    "own request id": get(ECHO, headers=(("x-request-id", "mine"),)),
    "injected headers sent": get(ECHO, headers=(("explain", "True"), ("url_path", "mine"))),
    "content type in lower case": Call(ECHO, b"[1]", headers=(("content-type", JSON),)),
    "expect": Call(ECHO, b"[1]", JSON, headers=(("Expect", "100-continue"),)),
    "gzip": Call(ECHO, b"as it is", "text/plain", headers=(("Content-Encoding", "gzip"),)),
    "largest body": Call("/predictions/greeter", b"x" * (MAX_BYTES - 100), "text/plain"),
    **{f"body: {name}": Call(ECHO, *body) for name, body in BODIES.items()},
    **{
        f"{method} {name}": Call(ECHO, *BODIES[name], method)
        for method in ("PUT", "GET")
        for name in ("json object", "form", "multipart file", "binary without a type", "no body")
    },
    "DELETE": Call(ECHO, method="DELETE"),
    **{f"POST {path}": as_json(path, {"a": 1}) for path in ROUTES + WRONG_ROUTES},
    **{
        f"{name} to {path}": Call(path, *BODIES[name])
        for path in ("/v1/models/echo:predict", "/v2/models/echo/infer", "/echo/predict?data=2")
        for name in ("json malformed", "text", "form", "multipart json file", "no body")
    },
    **{f"GET {path}": get(path) for path in ("/predictions/absent", "/nowhere", "/echo/predict")},
    **{f"GET {path}": get(path, management=True) for path in MANAGEMENT},
    **{f"moody: {name}": as_json("/predictions/moody", order) for name, order in ORDERS.items()},
    "moody: status on v1": as_json("/v1/models/moody:predict", ORDERS["status 400"]),
    "moody: raises on v2": as_json("/v2/models/moody/infer", ORDERS["raises value"]),
    **{
        f"{model}: {name}": call._replace(path=call.path.format(model))
        for model in ("scripted", "eager")
        for name, call in {
            "json": as_json("/predictions/{}", [1, 2, 3]),
            "form": Call("/predictions/{}", b"data=%5B1,0,0.5%5D", FORM),
            "file": Call("/predictions/{}", parts(part("data", b"[4,5,6]", "a.txt")), MULTIPART),
            "wrong shape": as_json("/predictions/{}", [1, 2]),
            "explanation": as_json("/explanations/{}", [1, 2, 3]),
        }.items()
    },
}

V1, V2 = "/v1/models/enveloped:predict", "/v2/models/enveloped/infer"
NUMBERS = {"name": "x", "shape": [2, 2], "datatype": "FP32", "data": [1, 2, 3, 4.5]}
WORDS = {"name": "words", "shape": [2], "datatype": "BYTES", "data": ["one", "two"]}
ENVELOPE_CALLS = {
    "instances": as_json(V1, {"instances": [1, "two", {"three": [3]}]}),
    "no instances": as_json(V1, {"instances": []}),
    "instances missing": as_json(V1, {"other": 1}),
    "base64": as_json(V1, {"instances": [{"b64": "AP8="}, {"image": {"b64": "AP8="}}]}),
    "refused": as_json(V1, {"instances": ["refuse"]}),
    "explanation": as_json("/v1/models/enveloped:explain", {"instances": [1]}),
    "instances on /predictions": as_json("/predictions/enveloped", {"instances": [1, 2]}),
    "instances on /invocations": as_json("/invocations?model_name=enveloped", {"instances": [1]}),
    "instances as bytes": Call(V1, b'{"instances": [1]}', "application/octet-stream"),
    "instances as text": Call(V1, b'{"instances": [1]}', "text/plain"),
    "instances in a form": Call(V1, b'data={"instances":[1]}', FORM),
    "instances in a file": Call(
        V1, parts(part("data", b'{"instances":[1]}', "a", JSON)), MULTIPART
    ),
    "malformed": Call(V1, b"{", JSON),
    "no body": Call(V1),
    "tensors": as_json(V2, {"id": "mine", "inputs": [NUMBERS, WORDS]}),
    "tensors without an id": as_json(V2, {"inputs": [NUMBERS]}),
    "tensors on v1": as_json(V1, {"id": "mine", "inputs": [NUMBERS]}),
    "tensor of the wrong shape": as_json(V2, {"inputs": [{**NUMBERS, "shape": [3]}]}),
    "description": get("/models/enveloped?customized=true", management=True),
    "base_handler": as_json("/v1/models/base:predict", {"instances": [[1.0, 2, 3], [0, 0, 1]]}),
}
