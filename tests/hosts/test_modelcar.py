"""Models from oci://, whose folder is a link into another container."""

import pytest
from check.samples import archive

from support.huggingface_models import text_model
from support.mounts import modelcar
from support.projects import ECHO, write_tree
from support.servers import HOSTS, SUREHAND, running, serve
from surehand import Handler, TextClassifier
from surehand.cli.ports import free_ports
from surehand.testing import Client

pytestmark = pytest.mark.slow

HANDLER = """
import os
from pathlib import Path
from surehand import Handler

class Reader(Handler):
    def load(self, model_dir, device):
        folders = model_dir, model_dir.resolve(), Path(__file__).resolve().parent, Path(os.getcwd())
        self.words = [(folder / "data/word").read_text() for folder in folders]

    def predict(self, items):
        return [self.words for _ in items]
"""


def test_a_handler_finds_its_files_by_any_path_when_the_link_comes_late(tmp_path):
    files = write_tree(tmp_path / "image", {"handler.py": HANDLER, "data/word": "here"})
    link, (port,) = tmp_path / "models", free_ports(1)
    command = [*SUREHAND, "serve", link, "--port", port]
    with running(command, env={"MODEL_INIT_MODE": "async"}) as server:
        server.name, server.url = "models", f"http://127.0.0.1:{port}"
        server.wait_for(lambda: "Waiting for" in server.log, "the wait")
        with modelcar(files, link):
            server.wait_for(lambda: "Press Ctrl-C" in server.log, "the model")
            assert server.predict([0]) == [["here"] * 4]


def test_a_client_reads_the_folder_through_its_link(tmp_path):
    class Reader(Handler):
        def load(self, model_dir, device):
            self.word = (model_dir / "word").read_text()

        def predict(self, items):
            return [self.word for _ in items]

    with modelcar(write_tree(tmp_path / "image", {"word": "here"}), tmp_path / "models"):
        assert Client(Reader, tmp_path / "models").predict([0]) == ["here"]


def test_a_model_folder_is_served(tmp_path):
    folder = text_model("BertForSequenceClassification")
    (expected,) = Client(TextClassifier, folder).predict(["good"])
    with modelcar(folder, tmp_path / "models"), serve(tmp_path / "models") as server:
        assert server.predict(["good"]) == [pytest.approx(expected, abs=1e-5)]


@pytest.mark.parametrize("host", HOSTS)
def test_a_store_is_served(tmp_path, host):
    for file in ("zipped.mar", "loose"):
        archive(tmp_path / "image/model-store" / file, handler=ECHO)
    link = tmp_path / "models"
    with modelcar(tmp_path / "image", link), serve(link, host=host) as server:
        for server.name in ("zipped", "loose"):
            assert server.predict(["a"]) == ["a"]
