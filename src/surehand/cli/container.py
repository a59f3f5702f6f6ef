"""The image's entry point: `surehand serve`, with the arguments that the platform implies.

Its first argument is the --host flag to use on SageMaker, whose command has no flags.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from pathlib import Path

from surehand.cli.main import main
from surehand.repository.multi_model import is_multi_model
from surehand.torchserve_files.sagemaker import PROGRAM_VARIABLE

_SAGEMAKER_COMMAND = ["serve"]
_DEFAULT_SOURCE = "/mnt/models"
_NAME = "--name=model"  # Both platforms' own images call the model that.


def serve_arguments(host_flag: str, arguments: list[str]) -> list[str]:
    if arguments[:1] == _SAGEMAKER_COMMAND:
        return [*_on_sagemaker(os.environ), host_flag, *arguments[1:]]
    if os.environ.get("AIP_HTTP_PORT"):
        return _on_vertex(os.environ, arguments)
    return arguments


def _on_sagemaker(variables: Mapping[str, str]) -> list[str]:
    base = Path(variables.get("SAGEMAKER_BASE_DIR") or "/opt/ml")
    port = variables.get("SAGEMAKER_BIND_TO_PORT") or "8080"
    # The containers of a pipeline share a network, and each is given a range for its other ports.
    safe_ports = variables.get("SAGEMAKER_SAFE_PORT_RANGE", "").split("-")
    grpc_port = next((each for each in safe_ports if each and each != port), "0")
    model = [str(base / "models")] if is_multi_model() else [str(base / "model"), _NAME]
    return [*model, f"--port={port}", f"--grpc-port={grpc_port}"]


def _on_vertex(variables: Mapping[str, str], arguments: list[str]) -> list[str]:
    """Vertex AI runs the image's own command, unless the user gives other arguments."""
    port, uri = variables["AIP_HTTP_PORT"], variables.get("AIP_STORAGE_URI")
    replacements = {_DEFAULT_SOURCE: uri or _DEFAULT_SOURCE, f"--grpc-port={port}": "--grpc-port=0"}
    return [_NAME, *(replacements.get(each, each) for each in arguments), f"--port={port}"]


if __name__ == "__main__":
    if sys.argv[2:3] == _SAGEMAKER_COMMAND:
        os.environ.setdefault(PROGRAM_VARIABLE, "")  # A model there need not have a script.
    sys.argv[1:] = ["serve", *serve_arguments(sys.argv[1], sys.argv[2:])]
    main()
