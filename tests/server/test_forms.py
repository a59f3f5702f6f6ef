"""A multipart part gives the field that TorchServe would make of it."""

import pytest

from surehand.core.protocol.messages import Part
from surehand.server.forms import read_form

LATIN = "text/plain; charset=latin-1"


@pytest.mark.parametrize(
    ("head", "content_type"),
    [
        ('name="a"', ""),
        ('name="a"\r\nContent-Type: application/json', ""),
        ('name="a"\r\nContent-Transfer-Encoding: quoted-printable', ""),
        ('name="a"\r\nContent-Transfer-Encoding: base64', ""),
        ('NAME="a"; FILENAME="f"', "application/octet-stream"),
        (f'name="a"; filename=""\r\nContent-Type: {LATIN}', LATIN),
        (f"name=\"a\"; filename*=utf-8''f\r\nContent-Type: {LATIN}", LATIN),
    ],
)
def test_the_bytes_are_kept_and_only_a_file_has_a_type(head, content_type):
    body = f"--b\r\nContent-Disposition: form-data; {head}\r\n\r\nid=41\r\n--b--\r\n".encode()
    form = read_form(Part(body, "multipart/form-data; Boundary=b"))
    assert form == {"a": Part(b"id=41", content_type)}
