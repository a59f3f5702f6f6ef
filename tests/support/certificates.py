"""Certificates for localhost, made anew for each test run."""

from datetime import datetime, timedelta, timezone
from ipaddress import ip_address
from types import SimpleNamespace

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

_NAMES = [x509.DNSName("localhost"), x509.IPAddress(ip_address("127.0.0.1"))]


def _issue(name, key, issuer, issuer_key):
    now = datetime.now(timezone.utc)
    is_authority = name != "localhost"
    builder = x509.CertificateBuilder(
        x509.Name.from_rfc4514_string(f"CN={issuer}"),
        x509.Name.from_rfc4514_string(f"CN={name}"),
        key.public_key(),
        x509.random_serial_number(),
        now - timedelta(days=1),
        now + timedelta(days=1),
    ).add_extension(x509.BasicConstraints(is_authority, None), critical=True)
    if not is_authority:
        builder = builder.add_extension(x509.SubjectAlternativeName(_NAMES), critical=False)
    return builder.sign(issuer_key, hashes.SHA256()).public_bytes(Encoding.PEM)


def write_certificates(folder, key=None):
    """Write a root, and a chain that a client can verify only if the server sends all of it."""
    root_key, middle_key, own_key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(3))
    key = key or own_key
    files = SimpleNamespace(
        root=folder / "root.pem", chain=folder / "chain.pem", key=folder / "key.pem"
    )
    files.root.write_bytes(_issue("root", root_key, "root", root_key))
    files.chain.write_bytes(
        _issue("localhost", key, "middle", middle_key)
        + _issue("middle", middle_key, "root", root_key)
    )
    files.key.write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
    return files
