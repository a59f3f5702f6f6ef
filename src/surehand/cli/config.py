"""`surehand config`."""

import sys
from pathlib import Path
from typing import Annotated, Optional

import typer

from surehand.core.errors import SetupError
from surehand.torchserve_files.generator.profiles import Profile, find_target


def config(
    profile: Annotated[
        Optional[Profile],
        typer.Option(case_sensitive=False, help="Default: gpu if there is one, or else cpu."),
    ] = None,
    model_store: Annotated[
        Optional[Path], typer.Option(help="The folder of archives, or the one that pack wrote.")
    ] = None,
    yaml: Annotated[
        bool, typer.Option("--yaml", help="Print a model-config.yaml instead. It needs no store.")
    ] = False,
    host: Annotated[
        Optional[str], typer.Option(help="For inference. Off loopback, tokens are on.")
    ] = None,
    cores: Annotated[
        Optional[int], typer.Option(min=1, max=4096, help="Default: this machine's.")
    ] = None,
    gpus: Annotated[
        Optional[int], typer.Option(min=0, max=4096, help="Default: this machine's.")
    ] = None,
    memory: Annotated[
        Optional[str], typer.Option(metavar="SIZE", help="Such as 16GB. Default: this machine's.")
    ] = None,
    model_size: Annotated[
        Optional[str], typer.Option(metavar="SIZE", help="Default: each archive's, unpacked.")
    ] = None,
) -> None:
    """Print a tuned config.properties for TorchServe."""
    from dataclasses import replace

    from surehand.core.devices.selection import count_gpus
    from surehand.core.model_config import ModelConfig
    from surehand.torchserve_files.generator.model_keys import explained_config_text
    from surehand.torchserve_files.generator.profiles import parse_size
    from surehand.torchserve_files.generator.properties import (
        Listeners,
        properties_text,
        queue_warnings,
        warnings_in,
    )
    from surehand.torchserve_files.generator.snapshot import SnapshotModel, read_snapshot_models
    from surehand.torchserve_files.store import find_store

    _check_flags(profile, gpus, host, yaml)
    profile = profile or (Profile.gpu if (count_gpus() if gpus is None else gpus) else Profile.cpu)
    target = find_target(profile, cores, gpus, parse_size(memory, "--memory"))
    model_bytes = parse_size(model_size, "--model-size")
    if model_store:
        store = find_store(model_store)
        model_store, models = store.path, read_snapshot_models(store)
    elif yaml:
        models = [SnapshotModel("", "", "", ModelConfig())]
    else:
        raise SetupError("Give --model-store: the models' names come from its archives.")
    models = [replace(each, size=model_bytes or each.size) for each in models]
    if not yaml:
        listeners = Listeners(host) if host else None
        text = properties_text(models, listeners, target=target, store=str(model_store))
    elif len(models) == 1:
        (only,) = models
        text = explained_config_text(only.config, target, only.size, only.is_surehand)
    else:
        raise SetupError(f"--yaml is for one model, and {model_store} holds {len(models)}.")
    sys.stdout.write(text)
    for warning in (*warnings_in(text), *(() if yaml else queue_warnings(models, target))):
        print(f"warning: {warning}", file=sys.stderr)


def _check_flags(
    profile: Optional[Profile], gpus: Optional[int], host: Optional[str], yaml: bool
) -> None:
    if (profile is Profile.gpu and gpus == 0) or (profile is Profile.cpu and gpus):
        raise SetupError(f"--gpus {gpus} contradicts the profile. Leave out one of them.")
    if host and profile is Profile.kserve:
        raise SetupError("Leave out --host: in a pod, KServe's wrapper is what listens.")
    if host and yaml:
        raise SetupError("Leave out --host: model-config.yaml holds no address.")
