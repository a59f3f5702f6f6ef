"""A handler in Multi Model Server's own style, which fails to load while a file exists."""

import os
from pathlib import Path

from surehand import guarded

NOTES = Path(os.environ["NOTES"])


@guarded
class Classic:
    def initialize(self, context):
        if (NOTES / "sabotage").exists():
            raise OSError("the weights have gone")
        with (NOTES / "loads").open("a") as file:
            file.write(f"{os.getpid()}\n")
        self.model = {"pid": os.getpid(), "gpu_id": context.system_properties["gpu_id"]}

    def handle(self, data, context):
        return [getattr(self, "model", "served with no model")] * len(data)
