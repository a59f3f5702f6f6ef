"""TLS: reading the certificate and its key, and encrypting an HTTP connection."""

from __future__ import annotations

import asyncio
import base64
import json
import re
import ssl
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from surehand.core.errors import SetupError

_MAX_FILE_BYTES = 1 << 20
_RECORD_BYTES = 16_384
_PEM_BLOCK = re.compile(r"-----BEGIN ([A-Z0-9 ]+)-----((?:[^-]|-(?!-))*)-----END \1-----")
# The object identifiers of RSA, P-256 and P-384 keys. gRPC's clients accept no other kind.
_KEY_KINDS = ("06092a864886f70d010101", "06082a8648ce3d030107", "06052b81040022")
_NOT_ENCRYPTED = (
    b"HTTP/1.1 400 Bad Request\r\ncontent-type: text/plain\r\nconnection: close\r\n\r\n"
    b"This port uses TLS. Start the URL with https://\n"
)


@dataclass(frozen=True)
class Certificate:
    """A certificate chain and its key: in PEM for gRPC, and as a context for HTTP."""

    chain: bytes
    key: bytes = field(repr=False)
    context: ssl.SSLContext


def load_certificate(cert_file: Path | None, key_file: Path | None) -> Certificate | None:
    if not cert_file and not key_file:
        return None
    if not cert_file or not key_file:
        raise SetupError(
            "TLS needs both --tls-cert and --tls-key. If one file holds both, give it to each."
        )
    cert_flag, key_flag = f"--tls-cert {cert_file}", f"--tls-key {key_file}"
    chain = "".join(_read_blocks(cert_file, cert_flag, "CERTIFICATE", "x509")).encode()
    key = _read_blocks(key_file, key_flag, "PRIVATE KEY", "pkey")[0].encode()
    if re.search(rb"BEGIN ENCRYPTED|Proc-Type:", key):
        raise SetupError(
            f"{key_flag} is encrypted. Decrypt it with `openssl pkey -in FILE -out key.pem`."
        )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.options |= ssl.OP_NO_RENEGOTIATION
    with tempfile.NamedTemporaryFile() as file:  # `ssl` reads only files. This one is private.
        file.write(chain + key)
        file.flush()
        try:
            context.load_cert_chain(file.name, password="")
        except ssl.SSLError as error:
            raise SetupError(_explain(error.reason or "", cert_flag, key_flag)) from None
    own = base64.b64decode(chain.split(b"-----")[2])
    if not any(bytes.fromhex(kind) in own for kind in _KEY_KINDS):
        raise SetupError(f"gRPC cannot use {key_flag}. Use an RSA, P-256 or P-384 key.")
    return Certificate(chain, key, context)


def _read_blocks(path: Path, flag: str, label: str, tool: str) -> list[str]:
    """Return the file's PEM blocks of one kind, without what an editor may have added."""
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_FILE_BYTES)
    except OSError as error:
        raise SetupError(f"Cannot read {flag}: {error.strerror}.") from None
    text = content.decode(json.detect_encoding(content), "replace")
    found = _PEM_BLOCK.findall(text)
    if blocks := [(name, body) for name, body in found if name.endswith(label)]:
        if len(blocks) < text.count(f"{label}-----") / 2:
            raise SetupError(f"{flag} is cut short or damaged. Copy it again.")
        return [
            "\n".join([f"-----BEGIN {name}-----", *body.split(), f"-----END {name}-----\n"])
            for name, body in blocks
        ]
    if content.startswith(b"\x30") and not content.isascii():  # ASN.1 starts so.
        raise SetupError(
            f"{flag} is binary, and must be PEM. Convert DER with `openssl {tool} -inform der "
            "-in FILE -out FILE.pem`, or PKCS #12 with `openssl pkcs12 -nodes -in FILE -out "
            "FILE.pem`."
        )
    instead = f" It holds {found[0][0]} instead." if found else ""
    raise SetupError(
        f"{flag} must be a PEM file with the lines BEGIN {label} and END {label}.{instead}"
    )


def _explain(reason: str, cert_flag: str, key_flag: str) -> str:
    if "MISMATCH" in reason or reason == "NO_CERTIFICATE_ASSIGNED":
        return (
            f"{key_flag} is not the key of {cert_flag}. "
            "In a chain, the server's own certificate must come first."
        )
    if reason.endswith(("TOO_SMALL", "TOO_WEAK")):
        return f"{cert_flag} is too weak. Use SHA-256, and a P-256 or 2,048-bit RSA key."
    return f"{cert_flag} or {key_flag} is damaged. Copy them again."


class TlsTransport:
    """Encrypts what is written to a TCP transport, and decrypts what it has received.

    The event loop's own TLS hides a connection until its handshake is done, so no limit would
    count it. It also waits 30 seconds for an idle caller to confirm a close, which delays a stop.
    """

    def __init__(self, transport: asyncio.Transport, context: ssl.SSLContext) -> None:
        self._transport = transport
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=True)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def decrypt(self, data: bytes) -> bytes:
        """Reading also advances the handshake."""
        self._incoming.write(data)
        pieces = []
        try:
            while piece := self._tls.read(_RECORD_BYTES):
                pieces.append(piece)
        except ssl.SSLWantReadError:
            self._send()
            return b"".join(pieces)
        except ssl.SSLError as error:
            if error.reason == "HTTP_REQUEST":
                self._transport.write(_NOT_ENCRYPTED)
        self.close()
        return b""

    def write(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._tls.write(data)
            self._send()

    def close(self) -> None:
        with suppress(ssl.SSLError):  # It raises unless the caller has closed too.
            self._tls.unwrap()
        self._send()
        self._transport.close()

    def _send(self) -> None:
        if self._outgoing.pending and not self._transport.is_closing():
            self._transport.write(self._outgoing.read())
