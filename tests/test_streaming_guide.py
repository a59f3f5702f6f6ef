"""The requests in the guide to streaming."""

import re
import shlex
import subprocess

from support.servers import REPO, serve


def test_the_guides_handler_gives_every_answer_shown(tmp_path):
    page = (REPO / "docs/guides/streaming.md").read_text()
    (tmp_path / "echo.py").write_text(re.findall(r"(?ms)^```python\n(.*?)^```", page)[0])
    exchanges = re.findall(r"(?ms)^\$ (curl [^\n]*)\n(.*?)(?=^\$ |^```)", page)
    assert len(exchanges) == 2
    with serve(tmp_path / "echo.py", "--name", "echo") as server:
        for line, shown in exchanges:
            curl = [*shlex.split(line.replace("localhost:8080", server.url)), "--noproxy", "*"]
            assert (
                subprocess.run(curl, capture_output=True, text=True).stdout.strip() == shown.strip()
            )
