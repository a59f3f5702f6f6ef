"""TorchServe's forms, read without a server. Their oddities are in the other files."""

from urllib.parse import urlencode

from hypothesis import given
from hypothesis import strategies as st

from classic.calls import FORM, MULTIPART, part, parts
from surehand.classic.forms import fields_of
from surehand.core.errors import RequestError
from surehand.core.protocol.messages import Part

names = st.from_regex(r"[a-zé_-]{1,8}", fullmatch=True)
values = st.lists(st.sampled_from([b"\r", b"\n", b"-", b"cu", b"%", b"&", b"\xff"])).map(b"".join)
forms = st.lists(st.tuples(names, values), max_size=4)
PIECES = [
    b"--cut",
    b"--",
    b"\r",
    b"\n",
    b'Content-Disposition: a; name="',
    b"%",
    b"=",
    b"&",
    b"\xff",
]


@given(forms)
def test_a_form_gives_back_what_was_sent(fields):
    sent = [(name, Part(value)) for name, value in fields]
    assert fields_of(Part(urlencode(fields).encode(), FORM)) == sent
    assert fields_of(Part(parts(*(part(*field) for field in fields)), MULTIPART)) == sent


@given(st.lists(st.sampled_from(PIECES)).map(b"".join), st.sampled_from([FORM, MULTIPART]))
def test_any_body_gives_named_fields_or_a_refusal(body, content_type):
    try:
        names = [name for name, _ in fields_of(Part(body, content_type))]
    except RequestError as error:
        names = [error.code]
    assert "" not in names
    assert "internal_error" not in names
