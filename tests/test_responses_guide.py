"""The handlers in the guide to returning an image."""

import base64
import io
import re

import pytest
from PIL import Image

from support.bodies import response_to, send
from support.servers import REPO
from surehand.testing import Client


@pytest.mark.parametrize(("name", "kind"), [("Badges", "PNG"), ("JpegBadges", "JPEG")])
def test_the_guides_handler_returns_an_image(name, kind):
    page, names = (REPO / "docs/guides/responses.md").read_text(), {}
    exec("\n".join(re.findall(r"(?ms)^```python\n(.*?)^```", page)), names)
    client, content_type = Client(names[name]), f"image/{kind.lower()}"
    response = response_to(client, content="passing", headers={"content-type": "text/plain"})
    assert response.headers["content-type"] == content_type
    assert Image.open(io.BytesIO(response.body), formats=[kind]).size == (120, 24)
    passing, failing = send(client, json=["passing", "failing"])
    assert passing == {
        "b64": base64.b64encode(response.body).decode(),
        "content_type": content_type,
    }
    assert failing != passing
