"""`surehand manifest`."""

import sys
from enum import Enum
from typing import Annotated, Any, Optional

import typer

from surehand.cli.options import Assignments, Revision
from surehand.core.errors import SetupError


class Kind(str, Enum):
    service = "service"
    runtime = "runtime"
    cluster_runtime = "cluster-runtime"


class Runtime(str, Enum):
    surehand = "surehand"
    torchserve = "torchserve"


class Protocol(str, Enum):
    v1 = "v1"
    v2 = "v2"
    grpc_v2 = "grpc-v2"


class Mode(str, Enum):
    standard = "standard"
    knative = "knative"
    rawdeployment = "rawdeployment"
    serverless = "serverless"


def _option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text)


def _choice(text: str) -> Any:
    return typer.Option(case_sensitive=False, help=text)


def manifest(
    storage: Annotated[
        Optional[str], typer.Argument(help="Where the model is, such as s3://models/news.")
    ] = None,
    name: Annotated[Optional[str], _option("TEXT", "The service's name, and the model's.")] = None,
    revision: Revision = None,
    kind: Annotated[Kind, _choice("A runtime takes only --image.")] = Kind.service,
    image: Annotated[
        Optional[str], _option("TEXT", "Your build of plugins/Dockerfile. Default: the runtime's.")
    ] = None,
    runtime: Annotated[
        Optional[Runtime], _choice("Default: surehand. torchserve is KServe's stock one.")
    ] = None,
    protocol: Annotated[Optional[Protocol], _choice("Default: v1.")] = None,
    mode: Annotated[
        Optional[Mode], _choice("Default: standard. KServe before 0.16 knows only the last two.")
    ] = None,
    cpu: Annotated[
        Optional[str], _option("CORES", "For each pod. Default: 2, or 1 for TorchServe.")
    ] = None,
    memory: Annotated[
        Optional[str], _option("SIZE", "For each pod. Default: 4Gi, or 2Gi for TorchServe.")
    ] = None,
    gpus: Annotated[
        Optional[int], typer.Option(min=0, max=1000, metavar="COUNT", help="For each pod.")
    ] = None,
    replicas: Annotated[
        Optional[str], _option("COUNT|MIN-MAX", "A range scales with the load. Default: 1.")
    ] = None,
    assignments: Assignments = None,
    api_key_secret: Annotated[
        Optional[str], _option("NAME", "A Secret whose entry api-key callers must send.")
    ] = None,
    service_account: Annotated[
        Optional[str], _option("NAME", "The pods' ServiceAccount, as a private bucket needs.")
    ] = None,
    canary: Annotated[
        Optional[int],
        typer.Option(
            min=0,
            max=100,
            metavar="PERCENT",
            help="This model's share of a running service's traffic. It needs --mode knative.",
        ),
    ] = None,
) -> None:
    """Print a KServe InferenceService, or the runtime that it needs."""
    from surehand.kubernetes.manifests import inference_service, serving_runtime, to_yaml
    from surehand.kubernetes.spec import ServiceSpec

    for_service: dict[str, Any] = {
        "storage": storage,
        "name": name,
        "revision": revision,
        "runtime": runtime and runtime.value,
        "protocol": protocol and protocol.value,
        "mode": mode and mode.value,
        "cpu": cpu,
        "memory": memory,
        "gpus": gpus,
        "replicas": replicas,
        "assignments": assignments or None,
        "api_key_secret": api_key_secret,
        "service_account": service_account,
        "canary": canary,
    }
    given = {key: value for key, value in for_service.items() if value is not None}
    if kind is Kind.service:
        if storage is None or name is None:
            raise SetupError(
                "A service needs the model's place and a name, as in: "
                "surehand manifest s3://models/news --name news"
            )
        spec = ServiceSpec(image=image, **given)
        document = inference_service(spec)
        for warning in spec.warnings():
            print(f"warning: {warning}", file=sys.stderr)
        if gpus and not image and runtime is not Runtime.torchserve:
            print(
                "note: with no --image, the runtime's image must be built from "
                "plugins/Dockerfile.cuda, or the model will not load.",
                file=sys.stderr,
            )
    elif given or image is None:
        raise SetupError(
            f"--kind {kind.value} takes --image, your build of plugins/Dockerfile, and nothing "
            "else. The rest belongs to each service."
        )
    else:
        document = serving_runtime(image, cluster_wide=kind is Kind.cluster_runtime)
    print(to_yaml(document), end="")
