"""`surehand serve`: its flags, and the choice between the built-in server and TorchServe."""

import os
import socket
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from enum import Enum
from pathlib import Path
from typing import Annotated, Optional

import typer

from surehand.cli.console import echo
from surehand.cli.options import (
    Assignments,
    ModelDir,
    Revision,
    Untrusted,
    Workers,
    parse_agreement,
)
from surehand.core.errors import SetupError
from surehand.core.logs import log_to_stderr
from surehand.core.model_config import ModelConfig
from surehand.core.scratch import scratch_folder
from surehand.core.settings import check_settings


class Server(str, Enum):
    kserve = "kserve"
    torchserve = "torchserve"


def serve(
    source: Annotated[
        str,
        typer.Argument(
            help="A handler file, model folder, Hugging Face id, archive, store or URL."
        ),
    ],
    server: Annotated[
        Server,
        typer.Option(
            case_sensitive=False, help="kserve is the built-in server. torchserve needs Java."
        ),
    ] = Server.kserve,
    model_dir: ModelDir = None,
    revision: Revision = None,
    name: Annotated[Optional[str], typer.Option(help="The model's name in URLs.")] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="For HTTP. 0 takes a free one.")
    ] = 8080,
    grpc_port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 0,
    workers: Workers = None,
    timeout: Annotated[
        Optional[str], typer.Option(metavar="SECONDS", help="A request's deadline. Default: 600.")
    ] = None,
    config: Annotated[
        Optional[Path],
        typer.Option(help="A model-config.yaml or config.properties. Default: the one beside it."),
    ] = None,
    assignments: Assignments = None,
    watch: Annotated[
        bool,
        typer.Option("--watch", help="Swap in a changed handler or archive. Built-in server only."),
    ] = False,
    samples: Annotated[
        Optional[list[str]],
        typer.Option(metavar="[NAME=]FILE", help="With --watch: inputs to compare versions on."),
    ] = None,
    agreement: Annotated[
        Optional[str], typer.Option(metavar="PERCENT", help="Of the --samples. Default: 99.5.")
    ] = None,
    enable_model_api: Annotated[
        bool,
        typer.Option("--enable-model-api", help="Let callers register, scale and remove models."),
    ] = False,
    management_port: Annotated[
        Optional[int],
        typer.Option(min=0, max=65535, help="A port for the management API, as TorchServe's 8081."),
    ] = None,
    grpc_management_port: Annotated[
        Optional[int],
        typer.Option(min=0, max=65535, help="A port for management by gRPC, as TorchServe's 7071."),
    ] = None,
    metrics_port: Annotated[
        Optional[int],
        typer.Option(min=0, max=65535, help="A port for /metrics, as TorchServe's 8082."),
    ] = None,
    max_loaded_models: Annotated[
        Optional[int],
        typer.Option(min=1, metavar="N", help="Unload the least recently used to keep to N."),
    ] = None,
    untrusted: Untrusted = False,
    tls_cert: Annotated[
        Optional[Path],
        typer.Option(
            metavar="FILE", readable=False, help="A PEM certificate or chain, for HTTP and gRPC."
        ),
    ] = None,
    tls_key: Annotated[
        Optional[Path],
        typer.Option(metavar="FILE", readable=False, help="The certificate's private key."),
    ] = None,
    cors_origin: Annotated[
        Optional[list[str]],
        typer.Option(
            metavar="ORIGIN", help="Let this site's pages call the server. Repeat it, or give '*'."
        ),
    ] = None,
) -> None:
    """Serve a model, or all of a store's, in the foreground.

    On the built-in server, callers must send the key in SUREHAND_API_KEY, if that is set.
    """
    import uvloop

    from surehand.cli import serve_built_in, serve_torchserve
    from surehand.cli.ports import Address, listen
    from surehand.core.tracing import set_up_tracing
    from surehand.repository.model_repository import ModelRepository, RepositoryOptions
    from surehand.repository.multi_model import is_multi_model
    from surehand.server import auth, cors, tls
    from surehand.server.options import ServerOptions

    key = auth.take_from_environment()
    on_torchserve = server is Server.torchserve
    if on_torchserve:
        built_in_only = {
            auth.VARIABLE: key,
            "--watch": watch,
            "--enable-model-api": enable_model_api,
            "--management-port": management_port is not None,
            "--grpc-management-port": grpc_management_port is not None,
            "--metrics-port": metrics_port is not None,
            "--max-loaded-models": max_loaded_models,
        }
        for feature in filter(built_in_only.get, built_in_only):
            raise SetupError(f"{feature} works only on the built-in server. Leave out --server.")
        if tls_cert or tls_key:
            raise _built_in_only("TLS", "certificate_file, private_key_file and an https address")
        if cors_origin:
            raise _built_in_only("--cors-origin", "cors_allowed_origin")
        serve_torchserve.check_java()
    if (samples and not watch) or (agreement and not samples):
        raise SetupError("--agreement goes with --samples, and --samples goes with --watch.")
    check = None
    if samples:
        from surehand.compare.gate import AgreementCheck, without_refused

        check = AgreementCheck(samples, parse_agreement(agreement or "99.5"))
    certificate = tls.load_certificate(tls_cert, tls_key)
    origins = [cors.parse_origin(each) for each in cors_origin or []]
    assignments = assignments or []
    overrides = overrides_from({"workers": workers, "timeout": timeout}, assignments)
    log_to_stderr(overrides.settings.log_format, overrides.settings.log_level)
    options = RepositoryOptions(
        source,
        model_dir,
        name,
        config,
        overrides,
        assignments,
        watch,
        on_torchserve,
        revision,
        untrusted,
        may_be_empty=enable_model_api or is_multi_model(),
    )
    with ExitStack() as stack:

        def listen_on(number: int, flag: str) -> socket.socket:
            return stack.enter_context(listen(Address(host, number), flag))

        scratch = stack.enter_context(scratch_folder())
        server_options = ServerOptions(
            listen_on(port, "--port"),
            None if management_port is None else listen_on(management_port, "--management-port"),
            None if metrics_port is None else listen_on(metrics_port, "--metrics-port"),
            grpc_port,
            key,
            certificate,
            origins,
            watch,
            enable_model_api,
            max_loaded_models,
            grpc_management_port,
        )
        server_options.check()
        if grpc_port:
            listen(Address(host, grpc_port), "--grpc-port").close()
        if grpc_management_port:
            listen(Address(host, grpc_management_port), "--grpc-management-port").close()
        _await_mount(Path(source))
        repository = ModelRepository(options, scratch)
        opened = repository.open_all()
        if check:
            check.check_names([each.name for each in opened.values()])
            opened = without_refused(opened)
        settings = next((each.config.settings for each in opened.values()), overrides.settings)
        log_to_stderr(settings.log_format, settings.log_level)
        if on_torchserve:
            defaults = [each for each in opened.values() if each.is_default]
            serve_torchserve.serve(defaults, server_options.listener, grpc_port, scratch)
            return
        set_up_tracing()  # Otherwise the first request would wait for the SDK's imports.
        # Unlike asyncio's own loop, uvloop joins the writes of one iteration into one system call.
        uvloop.run(serve_built_in.serve(repository, opened, server_options, check))


def _built_in_only(feature: str, properties: str) -> SetupError:
    return SetupError(
        f"{feature} works only on the built-in server. Leave out --server, or start TorchServe "
        f"yourself with {properties} in its config.properties."
    )


def overrides_from(flags: Mapping[str, Optional[str]], assignments: Sequence[str]) -> ModelConfig:
    """Merge the environment, the settings that have their own flag, and `--set`. The last wins."""
    config = ModelConfig().with_environment()
    for key, value in flags.items():
        if value is not None:
            config = config.with_settings(check_settings({key: value}, f"--{key}"))
    return config.with_assignments(assignments)


def _await_mount(path: Path) -> None:
    """Wait for an oci:// model, whose folder a KServe sidecar links in after the start."""
    if os.environ.get("MODEL_INIT_MODE") == "async" and path.is_absolute() and not path.exists():
        echo(f"Waiting for {path}...")
        while not path.exists():
            time.sleep(0.2)
