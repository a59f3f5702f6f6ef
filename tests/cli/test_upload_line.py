"""The curl line that `serve` prints for a model that takes a file."""

import json
import re
import subprocess

import pytest

from support.projects import write_tree
from support.servers import serve

CONTENT = bytes(range(256)) * 4
HEAD = "from typing import TypedDict\nfrom surehand import Handler\n"
FILE = """
class Hex(Handler):
    examples = EXAMPLES
    def predict(self, files: list[bytes]):
        return [file.hex() for file in files]
"""
FORM = """
class Page(TypedDict):
    scan: bytes
    note: str
    sizes: list[int]

class Hex(Handler):
    examples = [{"scan": b"\\xff", "note": "@it's; a note", "sizes": [1, 2]}]
    def predict(self, pages: list[Page]):
        return [[page["scan"].hex(), page["note"], page["sizes"]] for page in pages]
"""
MODELS = {
    "no examples": (FILE.replace("EXAMPLES", "[]"), CONTENT.hex()),
    "an example in base64": (FILE.replace("EXAMPLES", "['/w==']"), CONTENT.hex()),
    "a form": (FORM, [CONTENT.hex(), "@it's; a note", [1, 2]]),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("host", "model"),
    [
        *(("kserve", name) for name in MODELS),
        ("torchserve", "no examples"),
        ("torchserve", "a form"),
    ],
)
def test_the_printed_line_uploads_a_file(tmp_path, host, model):
    code, expected = MODELS[model]
    write_tree(tmp_path, {"model/handler.py": HEAD + code})
    (tmp_path / "FILE").write_bytes(CONTENT)
    with serve(tmp_path / "model/handler.py", host=host) as server:
        curl = re.search(r"^  (curl .*)$", server.log, re.MULTILINE)[1]
        command = ["sh", "-c", f"{curl} -s --noproxy '*'"]
        answer = subprocess.run(command, capture_output=True, cwd=tmp_path).stdout
    assert json.loads(answer) == expected
