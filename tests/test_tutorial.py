"""The tutorial, followed from top to bottom on two tiny models.

Its `sh` and `console` blocks run here. Its `bash` blocks need pip, Docker or a cluster, and do not.
"""

import os
import re
import shlex
import shutil
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
import yaml

from support import simple_models
from support.servers import REPO, serve, stock_torchserve, surehand

TUTORIAL = (REPO / "docs/tutorial.md").read_text()
TEXTS = ["Markets closed higher", "The home team won"]


def save_model(folder, margin):
    """Save a classifier that gives each of TEXTS its own label, with logits `margin` apart."""
    wrapper, _ = simple_models.classifier(labels_list=["business", "sport"], do_lower_case=True)
    network = wrapper.model.eval()
    with torch.no_grad():
        batch = wrapper.tokenizer(TEXTS, padding=True, return_tensors="pt")
        business, sport = network.bert(**batch).pooler_output
        direction = margin * (business - sport) / (business - sport).square().sum()
        network.classifier.weight.copy_(torch.stack([direction, -direction]))
        network.classifier.bias.copy_(-network.classifier.weight @ (business + sport) / 2)
    shutil.copytree(simple_models.save(wrapper), folder)


def rounded(output):
    """The tutorial shows scores to two places."""
    return re.sub(r"0\.\d{3,}", lambda score: f"{float(score[0]):.2f}", output).strip()


class Reader(ExitStack):
    """Types the tutorial's commands in one folder. Servers take free ports instead of 8080."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.printed = ""
        self.server = None

    def type(self, line):
        words = shlex.split(line)
        if words[:2] == ["surehand", "serve"]:
            self.switch_to(serve(*words[2:], cwd=self.folder))
        elif words[0] == "torchserve":
            assert line in self.printed
            config, store = (self.folder / word for word in (words[-3], words[-1]))
            self.switch_to(stock_torchserve(store, "news", config.read_text()))
        else:
            result = self.shell(line)
            assert result.returncode == 0, result.stdout
            self.printed += result.stdout

    def switch_to(self, server):
        self.close()
        self.server = self.enter_context(server)

    def expect(self, line, shown):
        """Waits for the answer, because `--watch` changes versions in the background."""
        line = line.replace("curl", "curl -s", 1).replace("localhost:8080", self.server.url)
        self.server.wait_for(
            lambda: rounded(self.shell(line).stdout) == shown.strip(), f"{line} to print {shown}"
        )

    def shell(self, line):
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        env = {"PATH": path, "no_proxy": "*"}
        return surehand("-c", line, command=["bash"], cwd=self.folder, env=env)


@pytest.mark.slow
def test_the_tutorial(tmp_path):
    save_model(tmp_path / "outputs", margin=4)
    save_model(tmp_path / "outputs-2", margin=2)
    answers_checked = 0
    with Reader(tmp_path) as reader:
        for language, block in re.findall(r"(?ms)^```(\w+)\n(.*?)^```", TUTORIAL):
            if language == "python":
                (tmp_path / "test_news.py").write_text(block)
            elif language == "sh":
                for line in block.splitlines():
                    reader.type(line)
            elif language == "console":
                for line, shown in re.findall(r"(?m)^\$ (.*)\n(.*)$", block):
                    reader.expect(line, shown)
                    answers_checked += 1
        assert reader.server.log.count("Serving the new version of news") == 2
    assert answers_checked == 7
    assert reader.printed.count("2 passed") == 2

    runtime = yaml.safe_load((tmp_path / "runtime.yaml").read_text())
    for version in ("1.0", "2.0"):
        service = yaml.safe_load((tmp_path / f"news-{version}.yaml").read_text())
        model = service["spec"]["predictor"]["model"]
        assert service["metadata"]["name"] == "news"
        assert model["storageUri"] == f"s3://models/news/{version}"
        assert model["runtime"] == runtime["metadata"]["name"]
