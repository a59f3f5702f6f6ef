"""The keys that TorchServe writes where it starts, when its tokens are on."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Tokens:
    folder: Path
    management_port: int

    @property
    def file(self) -> Path:
        return self.folder / "key_file.json"

    def header(self, api: str) -> dict[str, str]:
        """Empty if tokens are off, or TorchServe has not written them yet."""
        try:
            return {"Authorization": f"Bearer {json.loads(self.file.read_bytes())[api]['key']}"}
        except (FileNotFoundError, ValueError):
            return {}

    def advice(self) -> str:
        if not self.file.exists():
            return ""
        renewal = f"http://127.0.0.1:{self.management_port}/token?type=inference"
        return (
            "Other machines can reach this address, so callers need that key. It lasts an hour.\n"
            f"The keys are in {self.file}. For a new one, send the API key there to {renewal}\n"
        )
