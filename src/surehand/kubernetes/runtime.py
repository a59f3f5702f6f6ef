"""The ServingRuntime, which tells KServe how to start surehand."""

from __future__ import annotations

from surehand.kubernetes import container, values
from surehand.kubernetes.container import GRPC_PORT, HTTP_PORT, Document
from surehand.kubernetes.spec import DEFAULT_SIZES
from surehand.torchserve_files.registration import BY_ROUTE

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
        "env": [
            {"name": "SUREHAND_LOG_FORMAT", "value": "json"},
            # KServe sets it for its own TorchServe runtime alone. As there, it counts only with
            # enable_envvars_config in the store's config.properties.
            {"name": "TS_SERVICE_ENVELOPE", "value": BY_ROUTE},
        ],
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
            "supportedModelFormats": [
                {"name": NAME, "version": "1", "autoSelect": True},
                # Only for a service that names this runtime, so that installing it moves none.
                {"name": "pytorch", "version": "1", "autoSelect": False},
            ],
            "protocolVersions": ["v1", "v2", "grpc-v2"],
            "containers": [server],
        },
    }
