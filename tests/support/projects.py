"""Small handler projects on disk."""

ECHO = """
from surehand import Handler

class Echo(Handler):
    examples = ["it's an example"]

    def predict(self, texts: list[str]):
        return texts
"""


def write_tree(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def assert_plain_error(result, *phrases):
    last_line = result.stdout.strip().splitlines()[-1]
    assert result.returncode == 1, result.stdout
    assert last_line.startswith("error: "), result.stdout
    for phrase in phrases:
        assert phrase in last_line
