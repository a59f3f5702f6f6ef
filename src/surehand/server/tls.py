"""Reads and checks the certificate and the key for TLS."""

from __future__ import annotations

import base64
import re
import ssl
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from surehand.core.errors import SetupError

_MAX_FILE_BYTES = 1 << 20
_PEM_BLOCK = re.compile(r"-----BEGIN ([A-Z0-9 ]+)-----((?:[^-]|-(?!-))*)-----END \1-----")
# The object identifiers of RSA, P-256 and P-384 keys. gRPC's clients accept no other kind.
_KEY_KINDS = ("06092a864886f70d010101", "06082a8648ce3d030107", "06052b81040022")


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
    try:
        text = content.decode()
    except UnicodeDecodeError:
        raise SetupError(
            f"{flag} is not UTF-8 text. If it is PEM, save it as UTF-8. Convert DER with `openssl "
            f"{tool} -inform der -in FILE -out FILE.pem`, or PKCS #12 with `openssl pkcs12 -nodes "
            "-in FILE -out FILE.pem`."
        ) from None
    found = _PEM_BLOCK.findall(text)
    if blocks := [(name, body) for name, body in found if name.endswith(label)]:
        if len(blocks) < text.count(f"{label}-----") / 2:
            raise SetupError(f"{flag} is cut short or damaged. Copy it again.")
        return [
            "\n".join([f"-----BEGIN {name}-----", *body.split(), f"-----END {name}-----\n"])
            for name, body in blocks
        ]
    instead = f" It holds {found[0][0]} instead." if found else ""
    raise SetupError(
        f"{flag} must be a PEM file in UTF-8, with the lines BEGIN {label} and END {label}."
        + instead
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
