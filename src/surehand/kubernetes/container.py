"""The parts of a container that the runtime and the service both state."""

from __future__ import annotations

from typing import Any

Document = dict[str, Any]

HTTP_PORT = 8080
GRPC_PORT = 8081
LIVE = "/v2/health/live"
READY = "/v2/health/ready"


def http_get(path: str) -> Document:
    return {"httpGet": {"path": path, "port": HTTP_PORT}}


def readiness_probe() -> Document:
    """KServe's default only opens the port, which works long before the model does."""
    return {**http_get(READY), "periodSeconds": 2, "timeoutSeconds": 5, "failureThreshold": 3}


def resources(cpu: str, memory: str, gpus: int = 0) -> Document:
    """Equal requests and limits: threads are counted from the limit, and must get those cores."""
    amounts = {"cpu": cpu, "memory": memory, **({"nvidia.com/gpu": str(gpus)} if gpus else {})}
    return {"requests": amounts, "limits": amounts}


def security_context() -> Document:
    """The `restricted` Pod Security level. The user is the image's, or the cluster's choice."""
    return {
        "runAsNonRoot": True,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }
