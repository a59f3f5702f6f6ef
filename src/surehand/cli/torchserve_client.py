"""A client for the management API of the TorchServe that `serve` started."""

from __future__ import annotations

import http.client
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class ManagementClient:
    folder: Path
    """The folder that TorchServe started in, where it writes its keys."""
    port: int

    @property
    def key_file(self) -> Path:
        return self.folder / "key_file.json"

    def authorization(self, api: str) -> str:
        """The Authorization header, or "" if tokens are off or have not been written yet."""
        try:
            return f"Bearer {json.loads(self.key_file.read_bytes())[api]['key']}"
        except (FileNotFoundError, ValueError):
            return ""

    def advice(self) -> str:
        if not self.key_file.exists():
            return ""
        renewal = f"http://127.0.0.1:{self.port}/token?type=inference"
        return (
            "Other machines can reach this address, so callers need that key. It lasts an hour.\n"
            f"The keys are in {self.key_file}. For a new one, send the API key there to {renewal}\n"
        )

    def renew_own_key(self) -> None:
        if self.key_file.exists():
            self._get("/token?type=management", "API", 60)

    def describe(self, model: str) -> dict[str, Any]:
        return dict((self._get(f"/models/{model}", "management", 60) or [{}])[0])

    def ask_worker(self, model: str, seconds: float) -> dict[str, Any]:
        """A worker's description of itself. The question queues behind earlier requests."""
        described = self._get(f"/models/{model}?customized=true", "management", seconds) or [{}]
        summary = described[0].get("customizedMetadata")
        return summary if isinstance(summary, dict) else {}

    def _get(self, path: str, api: str, seconds: float) -> Any:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=seconds)
        try:
            connection.request("GET", path, headers={"Authorization": self.authorization(api)})
            response = connection.getresponse()
            return json.loads(response.read()) if response.status == 200 else None
        except (OSError, http.client.HTTPException):
            return None
        finally:
            connection.close()
