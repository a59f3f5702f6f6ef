"""The InferenceService, which KServe lays over a runtime to make the pods."""

from __future__ import annotations

import math

from surehand.core.model_config import ModelConfig
from surehand.kubernetes import container, runtime, values
from surehand.kubernetes.container import GRPC_PORT, HTTP_PORT, LIVE, Document
from surehand.kubernetes.spec import KNATIVE_LONGEST_TIMEOUT, ServiceSpec

# KServe's own default is 0.9.0.
_TORCHSERVE_IMAGE = "pytorch/torchserve-kfs:0.12.0"
_TORCHSERVE_USER = 1000  # The image names its user, and runAsNonRoot needs a number.
_TORCHSERVE_PAUSE_SECONDS = 30  # It drops open requests when it stops, so they get this long.
_PAUSE_SECONDS = 5  # Requests still arrive until every node has heard that the pod is leaving.
_MARGIN_SECONDS = 5
_CPU_PERCENT = 70


def inference_service(order: ServiceSpec) -> Document:
    model = _torchserve_model(order) if order.on_torchserve else _surehand_model(order)
    model |= {
        "resources": container.resources(*order.size, order.gpus),
        "ports": _ports(order),
        **_probes(order),
    }
    predictor = {
        **_scaling(order),
        "timeout": _route_timeout(order),
        "enableServiceLinks": False,  # Or a service named surehand-x adds SUREHAND_X_* variables.
    }
    if not order.on_knative:  # Knative refuses these fields, and drains a pod by itself.
        _stop_gently(order, predictor, model)
        _confine(order, predictor, model)
    return {
        "apiVersion": "serving.kserve.io/v1beta1",
        "kind": "InferenceService",
        "metadata": {
            "name": order.name,
            "annotations": {"serving.kserve.io/deploymentMode": order.mode.capitalize()},
        },
        "spec": {"predictor": {**predictor, "model": model}},
    }


def _model(order: ServiceSpec, runtime_name: str, model_format: str) -> Document:
    return {
        "runtime": runtime_name,
        "modelFormat": {"name": model_format},
        "protocolVersion": order.protocol,
        "storageUri": order.storage,
    }


def _torchserve_model(order: ServiceSpec) -> Document:
    return {
        **_model(order, "kserve-torchserve", "pytorch"),
        "image": order.image or _TORCHSERVE_IMAGE + ("-gpu" if order.gpus else ""),
        "securityContext": {**container.security_context(), "runAsUser": _TORCHSERVE_USER},
    }


def _surehand_model(order: ServiceSpec) -> Document:
    options = [
        # Kubernetes expands $(NAME) in an argument, and reads $$ as $.
        f"--set={assignment.replace('$', '$$')}"
        for assignment in order.assignments
        if ModelConfig().with_assignments([assignment]).options
    ]
    return {
        **_model(order, runtime.NAME, runtime.NAME),
        **({"image": order.image} if order.image else {}),
        **({"args": options} if options else {}),
        "env": _variables(order),
        "securityContext": container.security_context(),
    }


def _variables(order: ServiceSpec) -> list[Document]:
    # The timeout is always stated: an archive's own might outlast the grace period.
    timeout = order.config.settings.timeout
    settings: Document = {"timeout": timeout}
    if timeout < 3 * order.config.settings.chunk_timeout:
        settings["chunk_timeout"] = timeout / 4  # Naming a hanging input takes two of these.
    if order.gpus:
        settings["device"] = "cuda"  # With auto, an image without CUDA would run on the CPU.
    variables: list[Document] = [
        {"name": f"SUREHAND_{name.upper()}", "value": "auto" if value is None else str(value)}
        for name, value in (settings | order.config.chosen).items()
    ]
    if order.api_key_secret:
        secret = {"secretKeyRef": {"name": order.api_key_secret, "key": "api-key"}}
        variables.append({"name": "SUREHAND_API_KEY", "valueFrom": secret})
    return variables


def _ports(order: ServiceSpec) -> list[Document]:
    """KServe routes to the first. Knative takes just one, and learns its protocol from the name."""
    names = ("http1", "h2c") if order.on_knative else ("http", "grpc")
    ports = [
        {"name": name, "containerPort": number, "protocol": "TCP"}
        for name, number in zip(names, (HTTP_PORT, GRPC_PORT))
    ]
    if order.is_grpc:
        ports.reverse()
    return ports[:1] if order.on_knative else ports


def _probes(order: ServiceSpec) -> Document:
    live = container.http_get(LIVE)
    if order.on_knative and order.is_grpc:  # Knative would move an httpGet to the gRPC port.
        script = (
            f"import http.client as h; c = h.HTTPConnection('127.0.0.1', {HTTP_PORT}); "
            f"c.request('GET', '{LIVE}'); raise SystemExit(c.getresponse().status != 200)"
        )
        live = {"exec": {"command": ["python", "-c", script]}}
    return {
        # Ten minutes for the port to open. Loading the model is not limited.
        "startupProbe": {**live, "periodSeconds": 2, "timeoutSeconds": 5, "failureThreshold": 300},
        "readinessProbe": container.readiness_probe(),
        "livenessProbe": {**live, "periodSeconds": 10, "timeoutSeconds": 5, "failureThreshold": 6},
    }


def _scaling(order: ServiceSpec) -> Document:
    least, most = values.replica_range(order.replicas)
    bounds = {"minReplicas": least, "maxReplicas": most}
    if least == most:
        return bounds
    if order.on_knative:  # A target, unlike containerConcurrency, never keeps a batch from filling.
        callers = order.config.settings.max_batch_size
        return {**bounds, "scaleMetric": "concurrency", "scaleTarget": callers}
    return {**bounds, "scaleMetric": "cpu", "scaleTarget": _CPU_PERCENT}


def _route_timeout(order: ServiceSpec) -> int:
    """Past surehand's deadline, so that the caller gets surehand's answer and not the proxy's."""
    seconds = math.ceil(order.config.settings.timeout) + _MARGIN_SECONDS
    return min(seconds, KNATIVE_LONGEST_TIMEOUT) if order.on_knative else seconds


def _stop_gently(order: ServiceSpec, predictor: Document, model: Document) -> None:
    pause = _TORCHSERVE_PAUSE_SECONDS if order.on_torchserve else _PAUSE_SECONDS
    drain = 0 if order.on_torchserve else _route_timeout(order)
    model["lifecycle"] = {"preStop": {"sleep": {"seconds": pause}}}
    predictor["terminationGracePeriodSeconds"] = pause + drain + _MARGIN_SECONDS


def _confine(order: ServiceSpec, predictor: Document, model: Document) -> None:
    # On the pod, this also covers the containers that KServe adds to fetch the model.
    predictor["securityContext"] = {"seccompProfile": {"type": "RuntimeDefault"}}
    if not order.on_torchserve:  # TorchServe writes into its home.
        model["securityContext"]["readOnlyRootFilesystem"] = True
        model["volumeMounts"] = [{"name": "tmp", "mountPath": "/tmp"}]
        predictor["volumes"] = [{"name": "tmp", "emptyDir": {}}]
