"""The pod that KServe's controller would make of a runtime and a service."""

import json
import os
import subprocess

from support.cluster.api_server import program

_NOT_FOR_THE_POD = ("minReplicas", "maxReplicas", "scaleMetric", "scaleTarget", "timeout", "model")
_NOT_FOR_THE_CONTAINER = ("runtime", "modelFormat", "protocolVersion", "storageUri", "args")


def pod_of(runtime_container, service):
    """It follows MergeRuntimeContainers and MergePodSpec, with Kubernetes' own strategic merge."""
    name, predictor = service["metadata"]["name"], service["spec"]["predictor"]
    model = predictor["model"]
    container = {
        **_without(model, _NOT_FOR_THE_CONTAINER),
        "name": "kserve-container",
        "args": runtime_container["args"] + model.get("args", []),
    }
    patch = {"spec": {**_without(predictor, _NOT_FOR_THE_POD), "containers": [container]}}
    pod = {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name},
        "spec": {"containers": [runtime_container]},
    }
    command = [program("kubectl"), f"--kubeconfig={os.devnull}", "patch", "--local", "-f=-"]
    command += ["--output=json", f"--patch={json.dumps(patch)}"]
    merged = subprocess.check_output(command, input=json.dumps(pod), text=True)
    return json.loads(merged.replace("{{.Name}}", name))


def _without(mapping, keys):
    return {key: value for key, value in mapping.items() if key not in keys}
