"""Builds KServe's ServingRuntime and InferenceService, and writes them as YAML."""

from __future__ import annotations

import math
import re
import sys
from typing import Any

import yaml

from surehand.core.model_config import ModelConfig
from surehand.kubernetes.spec import (
    DEFAULT_SIZES,
    KNATIVE_MAX_TIMEOUT,
    MODE_NAMES,
    ServiceSpec,
    image_name,
    replica_range,
)
from surehand.torchserve_files.registration import BY_ROUTE

_RUNTIME_NAME = "surehand"

# KServe's default image has TorchServe 0.9.0.
_TORCHSERVE_IMAGE = "pytorch/torchserve-kfs:0.12.0"
_TORCHSERVE_USER = 1000  # The image gives its user by name, but runAsNonRoot needs a number.
# TorchServe drops open requests when it stops, so the pod waits this long before stopping it.
_TORCHSERVE_PAUSE_SECONDS = 30
_PAUSE_SECONDS = 5  # Requests still arrive until every node has heard that the pod is leaving.
_MARGIN_SECONDS = 5
_CPU_PERCENT = 70

Document = dict[str, Any]

HTTP_PORT = 8080
GRPC_PORT = 8081
LIVE = "/v2/health/live"
READY = "/v2/health/ready"

# PyYAML leaves y, n, 1e3 and 0o7 unquoted, and Kubernetes reads them as booleans and numbers.
_SAFE_UNQUOTED = re.compile(r"(?![yYnN]$)([A-Za-z/]|--[a-z])[\w./:=-]*", re.ASCII)


def serving_runtime(image: str, cluster_wide: bool) -> Document:
    """Build the runtime, which tells KServe how to start the built-in server.

    It holds only the fields that both of KServe's modes accept. The service adds the rest.
    """
    server = {
        "name": "kserve-container",
        "image": image_name(image),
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
            # KServe sets this only for its own TorchServe runtime. As on TorchServe, it applies
            # only if the store's config.properties has enable_envvars_config.
            {"name": "TS_SERVICE_ENVELOPE", "value": BY_ROUTE},
        ],
        "resources": _resources(*DEFAULT_SIZES[_RUNTIME_NAME]),
        "readinessProbe": _readiness_probe(),
        "securityContext": _security_context(),
    }
    return {
        "apiVersion": "serving.kserve.io/v1alpha1",
        "kind": "ClusterServingRuntime" if cluster_wide else "ServingRuntime",
        "metadata": {"name": _RUNTIME_NAME},
        "spec": {
            "annotations": {
                "prometheus.kserve.io/port": str(HTTP_PORT),
                "prometheus.kserve.io/path": "/metrics",
            },
            "supportedModelFormats": [
                {"name": _RUNTIME_NAME, "version": "1", "autoSelect": True},
                # A pytorch service must name this runtime, so that installing it takes over no
                # existing service.
                {"name": "pytorch", "version": "1", "autoSelect": False},
            ],
            "protocolVersions": ["v1", "v2", "grpc-v2"],
            "containers": [server],
        },
    }


def inference_service(spec: ServiceSpec) -> Document:
    """Build the InferenceService, which KServe merges with a runtime to make the pods."""
    model = _torchserve_model(spec) if spec.on_torchserve else _surehand_model(spec)
    model |= {
        "resources": _resources(*spec.size, spec.gpus),
        "ports": _ports(spec),
        **_probes(spec),
    }
    predictor = {
        **_scaling(spec),
        "timeout": _route_timeout(spec),
        # Otherwise a Service named surehand-x would add SUREHAND_X_* variables to the pod.
        "enableServiceLinks": False,
    }
    if spec.service_account:
        predictor["serviceAccountName"] = spec.service_account
    if spec.canary is not None:
        predictor["canaryTrafficPercent"] = spec.canary
    if not spec.on_knative:  # Knative refuses these fields, and drains a pod by itself.
        _add_graceful_shutdown(spec, predictor, model)
        _add_pod_security(spec, predictor, model)
    return {
        "apiVersion": "serving.kserve.io/v1beta1",
        "kind": "InferenceService",
        "metadata": {
            "name": spec.name,
            "annotations": {"serving.kserve.io/deploymentMode": MODE_NAMES[spec.mode]},
        },
        "spec": {"predictor": {**predictor, "model": model}},
    }


def _model(spec: ServiceSpec, runtime_name: str, model_format: str) -> Document:
    return {
        "runtime": runtime_name,
        "modelFormat": {"name": model_format},
        "protocolVersion": spec.protocol,
        "storageUri": spec.uri,
    }


def _torchserve_model(spec: ServiceSpec) -> Document:
    return {
        **_model(spec, "kserve-torchserve", "pytorch"),
        "image": spec.image or _TORCHSERVE_IMAGE + ("-gpu" if spec.gpus else ""),
        "securityContext": {**_security_context(), "runAsUser": _TORCHSERVE_USER},
    }


def _surehand_model(spec: ServiceSpec) -> Document:
    options = [
        # Kubernetes expands $(NAME) in an argument, and reads $$ as $.
        f"--set={assignment.replace('$', '$$')}"
        for assignment in spec.assignments
        if ModelConfig().with_assignments([assignment]).options
    ]
    if spec.is_untrusted:
        options.append("--untrusted")
    return {
        **_model(spec, _RUNTIME_NAME, _RUNTIME_NAME),
        **({"image": spec.image} if spec.image else {}),
        **({"args": options} if options else {}),
        "env": _environment(spec),
        "securityContext": _security_context(),
    }


def _environment(spec: ServiceSpec) -> list[Document]:
    # Always set the timeout, because an archive's own might outlast the pod's grace period.
    timeout = spec.config.settings.timeout
    settings: Document = {"timeout": timeout}
    if timeout < 3 * spec.config.settings.chunk_timeout:
        # Finding the item that hangs takes two chunk timeouts.
        settings["chunk_timeout"] = timeout / 4
    if spec.gpus:
        settings["device"] = "cuda"  # With auto, an image without CUDA would silently use the CPU.
    variables: list[Document] = [
        {"name": f"SUREHAND_{name.upper()}", "value": "auto" if value is None else str(value)}
        for name, value in (settings | spec.config.chosen).items()
    ]
    if spec.api_key_secret:
        secret = {"secretKeyRef": {"name": spec.api_key_secret, "key": "api-key"}}
        variables.append({"name": "SUREHAND_API_KEY", "valueFrom": secret})
    return variables


def _ports(spec: ServiceSpec) -> list[Document]:
    """List the ports. KServe routes to the first. Knative takes one, named for its protocol."""
    names = ("http1", "h2c") if spec.on_knative else ("http", "grpc")
    ports = [
        {"name": name, "containerPort": number, "protocol": "TCP"}
        for name, number in zip(names, (HTTP_PORT, GRPC_PORT))
    ]
    if spec.is_grpc:
        ports.reverse()
    return ports[:1] if spec.on_knative else ports


def _probes(spec: ServiceSpec) -> Document:
    live = _http_get(LIVE)
    # Knative would send an httpGet probe to the gRPC port, so run a command. It can rely only on
    # Python, because TorchServe's image has no surehand and surehand's has no curl.
    if spec.on_knative and spec.is_grpc:
        script = (
            f"import http.client as h; c = h.HTTPConnection('127.0.0.1', {HTTP_PORT}); "
            f"c.request('GET', '{LIVE}'); raise SystemExit(c.getresponse().status != 200)"
        )
        live = {"exec": {"command": ["python", "-c", script]}}
    return {
        # The port has ten minutes to open. Loading the model has no limit.
        "startupProbe": {**live, "periodSeconds": 2, "timeoutSeconds": 5, "failureThreshold": 300},
        "readinessProbe": _readiness_probe(),
        "livenessProbe": {**live, "periodSeconds": 10, "timeoutSeconds": 5, "failureThreshold": 6},
    }


def _scaling(spec: ServiceSpec) -> Document:
    minimum, maximum = replica_range(spec.replicas)
    bounds = {"minReplicas": minimum, "maxReplicas": maximum}
    if minimum == maximum:
        return bounds
    if spec.on_knative:  # Unlike containerConcurrency, a target never stops a chunk from filling.
        callers = spec.config.settings.max_batch_size
        return {**bounds, "scaleMetric": "concurrency", "scaleTarget": callers}
    return {**bounds, "scaleMetric": "cpu", "scaleTarget": _CPU_PERCENT}


def _route_timeout(spec: ServiceSpec) -> int:
    """Return a timeout past surehand's, so that callers get surehand's error, not the proxy's."""
    seconds = math.ceil(spec.config.settings.timeout) + _MARGIN_SECONDS
    return min(seconds, KNATIVE_MAX_TIMEOUT) if spec.on_knative else seconds


def _add_graceful_shutdown(spec: ServiceSpec, predictor: Document, model: Document) -> None:
    pause = _TORCHSERVE_PAUSE_SECONDS if spec.on_torchserve else _PAUSE_SECONDS
    drain = 0 if spec.on_torchserve else _route_timeout(spec)
    model["lifecycle"] = {"preStop": {"sleep": {"seconds": pause}}}
    predictor["terminationGracePeriodSeconds"] = pause + drain + _MARGIN_SECONDS


def _add_pod_security(spec: ServiceSpec, predictor: Document, model: Document) -> None:
    # Set on the pod, this also covers the containers that KServe adds to fetch the model.
    predictor["securityContext"] = {"seccompProfile": {"type": "RuntimeDefault"}}
    if not spec.on_torchserve:  # TorchServe writes into its home folder.
        model["securityContext"]["readOnlyRootFilesystem"] = True
        model["volumeMounts"] = [{"name": "tmp", "mountPath": "/tmp"}]
        predictor["volumes"] = [{"name": "tmp", "emptyDir": {}}]


def _http_get(path: str) -> Document:
    return {"httpGet": {"path": path, "port": HTTP_PORT}}


def _readiness_probe() -> Document:
    """Probe the model. KServe's default only checks the port, which opens long before it loads."""
    return {**_http_get(READY), "periodSeconds": 2, "timeoutSeconds": 5, "failureThreshold": 3}


def _resources(cpu: str, memory: str, gpus: int = 0) -> Document:
    """Make requests equal limits, so that the threads get the cores that the limit promises."""
    amounts = {"cpu": cpu, "memory": memory, **({"nvidia.com/gpu": str(gpus)} if gpus else {})}
    return {"requests": amounts, "limits": amounts}


def _security_context() -> Document:
    """Meet the `restricted` Pod Security level. The image or the cluster chooses the user."""
    return {
        "runAsNonRoot": True,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, indentless=False)


def _represent_string(dumper: _Dumper, text: str) -> yaml.ScalarNode:
    style = None if _SAFE_UNQUOTED.fullmatch(text) else '"'
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _represent_string)


def to_yaml(document: Document) -> str:
    """Write a manifest that starts with `---`, so that several can be concatenated."""
    return yaml.dump(
        document, Dumper=_Dumper, sort_keys=False, explicit_start=True, width=sys.maxsize
    )
