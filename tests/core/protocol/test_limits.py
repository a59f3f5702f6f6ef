import sys
from pathlib import Path

import pytest

from support.servers import surehand

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("body", "status", "text"),
    [
        ("lists", 413, "5,000,000 lists and objects"),
        ("objects", 413, "5,000,000 lists and objects"),
        ("items", 413, "max_items"),
        ("nesting", 413, "nested more than 100"),
        ("late nesting", 413, "nested more than 100"),
        ("lists in a form", 413, "5,000,000 lists and objects"),
        ("escapes in a form", 200, "1 item"),
        ("inflated", 413, "max_body_bytes"),
        ("members", 413, "100,000 gzip members"),
        ("data", 400, "more values than its shape needs"),
        ("shape", 400, "up to 16 sizes"),
        ("inputs", 413, "10,000 inputs"),
        ("outputs", 413, "10,000 outputs"),
        ("parameters", 413, "1,000 parameters"),
        ("rows", 413, "5,000,000 rows"),
        ("empty rows", 413, "sizes of 0 or 1"),
        ("elements", 413, "BYTES elements"),
    ],
)
def test_the_worst_bodies_under_a_cap_on_memory_and_time(body, status, text):
    result = surehand(Path(__file__).with_name("worst_bodies.py"), body, command=[sys.executable])
    assert result.stdout.startswith(f"{status} "), result.stdout
    assert text in result.stdout
