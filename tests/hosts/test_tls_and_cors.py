"""`serve --tls-cert`, `--tls-key` and `--cors-origin`, with real clients."""

import codecs
import re
import shlex
import signal
import socket
import ssl
import subprocess
from contextlib import suppress

import grpc
import httpx
import pytest
from cryptography.hazmat.primitives import serialization as formats
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from hypothesis import given
from hypothesis import strategies as st
from starlette.datastructures import Headers

from support.certificates import write_certificates
from support.probes import PROBE, infer_request
from support.servers import REPO, serve, surehand
from surehand.core.errors import SetupError
from surehand.server.cors import parse_origin, with_cors
from surehand.server.tls import load_certificate

INFER = "/inference.GRPCInferenceService/ModelInfer"
NO_PROXY = [("grpc.enable_http_proxy", 0)]
SITE = "https://app.example.com"
KEY = {"authorization": "Bearer secret"}
PEM, DER = formats.Encoding.PEM, formats.Encoding.DER
PKCS8, TRADITIONAL = formats.PrivateFormat.PKCS8, formats.PrivateFormat.TraditionalOpenSSL


@pytest.fixture
def files(tmp_path):
    return write_certificates(tmp_path)


def trusting(root):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(root)
    return context


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its one file holds the key and the chain, as Notepad saves them."""
    files = write_certificates(tmp_path_factory.mktemp("tls"))
    both = files.key.with_name("both.pem")
    content = files.key.read_bytes() + files.chain.read_bytes()
    both.write_bytes(codecs.BOM_UTF8 + content.replace(b"\n", b"\r\n"))
    flags = ["--tls-cert", both, "--tls-key", both, "--set", "max_queue=4"]
    flags += ["--cors-origin", "HTTPS://App.Example.com:443/", "--cors-origin", "http://[::1]:3000"]
    with serve(PROBE, *flags, env={"SUREHAND_API_KEY": "secret"}) as server:
        server.root = files.root
        server.http.close()
        server.http = httpx.Client(verify=trusting(files.root), trust_env=False, timeout=60)
        yield server


def curl(*arguments, cwd=None):
    command = ["curl", "-sS", "--noproxy", "*", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, cwd=cwd)


def test_the_printed_curl_line_works(server, monkeypatch):
    (line,) = re.findall(r"(?m)^  curl (https://.*)", server.log)
    arguments = shlex.split(line.replace("$SUREHAND_API_KEY", "secret"))
    monkeypatch.setenv("CURL_CA_BUNDLE", str(server.root))
    assert curl(*arguments).stdout == '{"predictions":["warm"]}'


def test_httpx_sends_and_gets_megabytes(server):
    items = ["é" * 1_000_000, "huge"]
    response = server.post(server.v1_path, json={"instances": items}, headers=KEY)
    assert response.json()["predictions"] == [items[0], "0123456789" * 1_500_000]


@pytest.mark.parametrize("version", ["1.2", "1.3"])
def test_curl_with_each_version(server, version):
    result = curl(f"--tlsv{version}", "--tls-max", version, "--cacert", server.root, server.url)
    assert result.stdout == '{"status":"alive"}', result.stderr


def test_grpc(server):
    request = infer_request(server, "BYTES", [1], bytes_contents=[b"hello"]).SerializeToString()
    credentials = grpc.ssl_channel_credentials(server.root.read_bytes())
    with grpc.secure_channel(server.grpc_address, credentials, NO_PROXY) as channel:
        assert b"hello" in channel.unary_unary(INFER)(request, metadata=list(KEY.items()))
    with (
        grpc.insecure_channel(server.grpc_address, NO_PROXY) as channel,
        pytest.raises(grpc.RpcError, match="UNAVAILABLE"),
    ):
        channel.unary_unary(INFER)(request, metadata=list(KEY.items()))


@pytest.mark.filterwarnings("ignore:ssl.TLSVersion")
@pytest.mark.parametrize("port", ["url", "grpc_address"])
def test_tls_before_1_2_is_refused(server, port):
    context = trusting(server.root)
    context.set_ciphers("ALL:@SECLEVEL=0")
    context.minimum_version, context.maximum_version = ssl.TLSVersion.TLSv1, ssl.TLSVersion.TLSv1_1
    address = ("127.0.0.1", int(getattr(server, port).rpartition(":")[2]))
    with (
        socket.create_connection(address, 10) as connection,
        pytest.raises(ssl.SSLError, match=r"ALERT_PROTOCOL_VERSION|EOF"),
    ):
        context.wrap_socket(connection, server_hostname="localhost")


def test_plain_http_is_told_to_use_https(server):
    response = server.http.get(server.url.replace("https:", "http:"))
    assert (response.status_code, "https://" in response.text) == (400, True)


def test_a_preflight_needs_no_key_and_allows_any_header(server):
    asked = "authorization,content-type,x-tenant"
    headers = {"access-control-request-method": "POST", "access-control-request-headers": asked}
    url = f"{server.url}/predictions/{server.name}"
    allowed = server.http.options(url, headers={"origin": SITE, **headers})
    assert allowed.status_code == 200
    assert allowed.headers["access-control-allow-origin"] == SITE
    assert allowed.headers["access-control-allow-headers"] == asked
    other = server.http.options(url, headers={"origin": f"{SITE}.evil.test", **headers})
    assert other.status_code == 400
    assert "access-control-allow-origin" not in other.headers


@pytest.mark.parametrize(
    ("path", "item", "key", "status"),
    [
        ("/predictions/{}", "a", KEY, 200),
        ("/predictions/{}", "refuse", KEY, 400),
        ("/predictions/{}", "a", {}, 401),
        ("/predictions/other", "a", KEY, 404),
        ("/predictions/{}", "raise", KEY, 500),
    ],
)
def test_a_page_can_read_answers_and_errors(server, path, item, key, status):
    response = server.post(path, json=item, headers={"origin": SITE, **key})
    assert response.status_code == status
    assert response.headers["access-control-allow-origin"] == SITE
    exposed = response.headers["access-control-expose-headers"].split(", ")
    assert {"x-request-id", "server-timing"} <= set(exposed) & set(response.headers)


def test_a_page_can_read_a_429(server):
    body = '{"instances": [1, 2, 3, 4], "parameters": {"pause": 0.5}}'
    head = f"POST /v1/models/{server.name}:predict HTTP/1.1\r\nX-API-Key: secret\r\n"
    address = ("127.0.0.1", int(server.url.rpartition(":")[2]))
    with trusting(server.root).wrap_socket(
        socket.create_connection(address, 10), server_hostname="localhost"
    ) as connection:
        connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode() * 100)

        def refusal():
            response = server.post("/predictions/{}", json=1, headers={"origin": SITE, **KEY})
            return response.status_code == 429 and response

        response = server.wait_for(refusal, "the queue to fill")
    assert response.headers["access-control-allow-origin"] == SITE


def test_an_idle_caller_does_not_hold_up_a_stop(server):
    """The last test of this server. The event loop's own TLS would wait 30 seconds."""
    assert server.get("/").is_success
    server.process.send_signal(signal.SIGTERM)
    assert server.process.wait(25) == 0


def test_a_refused_origin_is_logged_once(caplog):
    cors = with_cors(None, [SITE])
    for origin in (SITE, *["http://localhost:1"] * 2, *(f"http://{n}.test" for n in range(30))):
        cors.preflight_response(Headers({"origin": origin, "access-control-request-method": "GET"}))
    assert len(caplog.messages) == 10
    assert caplog.text.count('"http://localhost:1"') == 1
    assert SITE not in caplog.text


def test_there_is_no_cors_without_the_flag(built_in):
    response = built_in.post("/predictions/{}", json=1, headers={"origin": SITE})
    assert response.is_success
    assert not [name for name in response.headers if name.startswith(("access-control", "vary"))]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--tls-key", "key.pem"], "TLS needs both --tls-cert and --tls-key"),
        (["--cors-origin", "example.com"], "Write the scheme"),
        (["--server", "torchserve", "--tls-cert", "cert.pem"], "certificate_file"),
        (["--server", "torchserve", "--cors-origin", "*"], "cors_allowed_origin"),
    ],
)
def test_a_fault_in_the_flags_is_named_before_a_model_loads(flags, message):
    result = surehand("serve", PROBE, "--port", "0", *flags)
    assert result.returncode == 1
    assert re.fullmatch(f"error: .*{message}.*\n", result.stdout)


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: f"Bag Attributes\n  name: é\n{text}\n\nend".encode(),
        lambda text: text.replace("\n", "  \n    ").encode(),
        lambda text: text.replace("\n", " ").encode(),
    ],
    ids=["Notepad", "comments", "indented", "one line"],
)
def test_pem_as_people_save_it(files, change):
    clean = files.chain.read_bytes(), files.key.read_bytes()
    for file in (files.chain, files.key):
        file.write_bytes(change(file.read_text()))
    loaded = load_certificate(files.chain, files.key)
    assert (loaded.chain, loaded.key) == clean


def saved(key, encoding=PEM, layout=PKCS8, password=b""):
    cipher = formats.BestAvailableEncryption(password) if password else formats.NoEncryption()
    return key.private_bytes(encoding, layout, cipher)


def certificates(chain):
    return re.findall(r"(?s)-----BEGIN.*?END CERTIFICATE-----\n", chain.decode())


OTHER = ec.generate_private_key(ec.SECP256R1())


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("key", lambda _: saved(OTHER, password=b"x"), "key.pem is encrypted"),
        ("key", lambda _: saved(OTHER, PEM, TRADITIONAL, b"x"), "key.pem is encrypted"),
        ("key", lambda _: saved(OTHER, DER), "key.pem is not UTF-8.*openssl pkey"),
        ("key", lambda key: key.decode().encode("utf-16"), "not UTF-8 text.*save it as UTF-8"),
        ("key", lambda key: key.decode().encode("utf-16-le"), "must be a PEM file in UTF-8"),
        ("key", lambda _: saved(OTHER), "key.pem is not the key of"),
        ("key", lambda _: saved(ed25519.Ed25519PrivateKey.generate()), "is not the key of"),
        ("key", lambda _: b"", "key.pem must be a PEM file"),
        ("key", lambda key: key[:40] + key[50:], "is damaged"),
        ("chain", lambda _: saved(OTHER), "It holds PRIVATE KEY instead"),
        ("chain", lambda chain: chain[:-100], "chain.pem is cut short"),
        ("chain", lambda chain: "".join(certificates(chain)[::-1]).encode(), "must come first"),
        ("chain", lambda chain: ssl.PEM_cert_to_DER_cert(certificates(chain)[0]), "openssl x509"),
    ],
)
def test_a_fault_in_a_file_is_named(files, file, change, message):
    path = getattr(files, file)
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(SetupError, match=message):
        load_certificate(files.chain, files.key)


def test_a_file_that_cannot_be_read_is_named(files, tmp_path):
    with pytest.raises(SetupError, match=r"Cannot read --tls-key .*gone: No such file"):
        load_certificate(files.chain, tmp_path / "gone")
    with pytest.raises(SetupError, match=r"Cannot read --tls-cert .*: Is a directory"):
        load_certificate(tmp_path, files.key)


@pytest.mark.parametrize(
    ("key", "message"),
    [
        (ed25519.Ed25519PrivateKey.generate(), "gRPC cannot use"),
        (ec.generate_private_key(ec.SECP521R1()), "gRPC cannot use"),
        (rsa.generate_private_key(65537, 1024), "too weak"),
    ],
)
def test_a_key_that_clients_would_refuse_is_named(tmp_path, key, message):
    files = write_certificates(tmp_path, key)
    with pytest.raises(SetupError, match=message):
        load_certificate(files.chain, files.key)


def test_a_p_384_key_in_the_older_layout_loads(tmp_path):
    key = ec.generate_private_key(ec.SECP384R1())
    files = write_certificates(tmp_path, key)
    files.key.write_bytes(saved(key, PEM, TRADITIONAL))
    assert load_certificate(files.chain, files.key).key == files.key.read_bytes()


@given(st.integers(0, 1000), st.integers(0, 70), st.binary(max_size=4))
def test_a_changed_chain_loads_or_gets_a_message(tmp_path_factory, start, length, inserted):
    files = write_certificates(tmp_path_factory.getbasetemp())
    chain = files.chain.read_bytes()
    files.chain.write_bytes(chain[:start] + inserted + chain[start + length :])
    with suppress(SetupError):
        assert load_certificate(files.chain, files.key).chain.startswith(b"-----BEGIN")


@pytest.mark.parametrize(
    ("written", "origin"),
    [
        ("*", "*"),
        (" http://LocalHost:80/\r", "http://localhost"),
        ("http://localhost:443", "http://localhost:443"),
        ("chrome-extension://abc", "chrome-extension://abc"),
    ],
)
def test_an_origin_is_spelled_as_a_browser_does(written, origin):
    assert parse_origin(written) == origin


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ("localhost:3000", "Write the scheme"),
        ("", "Write the scheme"),
        ("null", "Write the scheme"),
        ("https://a.test:99999", "any port"),
        ("https://a.test/app", r"has a path.* Give https://a\.test\."),
        ("https://a.test/,https://b.test", "Repeat the flag"),
        ("https://*.a.test", "Repeat the flag"),
        ("https://bücher.test", "xn--"),
    ],
)
def test_what_is_no_origin_is_named(written, message):
    with pytest.raises(SetupError, match=message):
        parse_origin(written)


@given(st.lists(st.sampled_from([*"aA0:/[]*.é ", "http://", ":80"])).map("".join))
def test_any_text_is_an_origin_or_gets_a_message(text):
    with suppress(SetupError):
        origin = parse_origin(f"http://{text}")
        assert origin == origin.lower().rstrip("/")
        assert not origin.endswith(":80")


@pytest.mark.slow
def test_the_guides_commands(tmp_path):
    page = (REPO / "docs/guides/security.md").read_text().replace("\\\n", "")
    make, with_tls, call, with_origins = map(
        shlex.split, re.findall(r"(?m)^(?:openssl|surehand|curl) .*", page)
    )
    subprocess.run(make, cwd=tmp_path, check=True, capture_output=True)
    (tmp_path / "model.py").write_text(PROBE.read_text())
    with serve(*with_tls[2:], *with_origins[3:], cwd=tmp_path) as server:
        port = server.url.rpartition(":")[2]
        arguments = [each.replace("8080", port) for each in call[1:]]
        answer = curl(*arguments, "-i", "-H", f"Origin: {SITE}", cwd=tmp_path).stdout
    assert f"access-control-allow-origin: {SITE}" in answer
    assert "hello" in answer
