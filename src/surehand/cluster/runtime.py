"""The ServingRuntime, which tells KServe how to start surehand."""

from __future__ import annotations

from surehand.cluster import container, values
from surehand.cluster.container import GRPC_PORT, HTTP_PORT, Document
from surehand.cluster.order import DEFAULT_SIZES

NAME = "surehand"


def serving_runtime(image: str, cluster_wide: bool) -> Document:
    """It holds only what both of KServe's modes accept. The service adds the rest."""
    server = {
        "name": "kserve-container",
        "image": values.image_name(image),
        "command": ["surehand", "serve"],
        "args": [
            "/mnt/models",
            "--host=0.0.0.0",
            f"--port={HTTP_PORT}",
            f"--grpc-port={GRPC_PORT}",
            "--name={{.Name}}",
        ],
        "env": [{"name": "SUREHAND_LOG_FORMAT", "value": "json"}],
        "resources": container.resources(*DEFAULT_SIZES[NAME]),
        "readinessProbe": container.readiness_probe(),
        "securityContext": container.security_context(),
    }
    return {
        "apiVersion": "serving.kserve.io/v1alpha1",
        "kind": "ClusterServingRuntime" if cluster_wide else "ServingRuntime",
        "metadata": {"name": NAME},
        "spec": {
            "annotations": {
                "prometheus.kserve.io/port": str(HTTP_PORT),
                "prometheus.kserve.io/path": "/metrics",
            },
            # A format of its own, so that installing it moves no service off another runtime.
            "supportedModelFormats": [{"name": NAME, "version": "1", "autoSelect": True}],
            "protocolVersions": ["v1", "v2", "grpc-v2"],
            "containers": [server],
        },
    }
