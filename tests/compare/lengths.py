"""A handler whose options make it a different version."""

import os
from pathlib import Path

import psutil

from surehand import Handler, InvalidInput


class Lengths(Handler):
    def load(self, model_dir, device):
        print("Loaded, with", [name for name in os.environ if name.endswith("API_KEY")])
        if self.options.get("broken"):
            raise ValueError("no weights")
        if folder := self.options.get("alone_in"):
            assert not any(psutil.pid_exists(int(each.name)) for each in Path(folder).iterdir())
            Path(folder, str(os.getpid())).touch()

    def predict(self, items):
        if "bad" in items:
            raise InvalidInput("not that one")
        longest = self.options.get("longest", 100)
        return [float("nan" if item == "nan" else min(len(item), longest)) for item in items]
