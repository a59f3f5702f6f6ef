"""What a person asks of a service, checked."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from surehand.core.errors import SetupError
from surehand.core.model_config import ModelConfig
from surehand.kubernetes import values

KNATIVE_LONGEST_TIMEOUT = 600  # The default of its max-revision-timeout-seconds.
# Cores and memory. TorchServe's are those that `surehand config --profile kserve` assumes.
DEFAULT_SIZES = {"surehand": ("2", "4Gi"), "torchserve": ("1", "2Gi")}


@dataclass(frozen=True)
class ServiceSpec:
    storage: str
    name: str
    runtime: str = "surehand"
    image: str | None = None
    protocol: str = "v1"
    mode: str = "standard"
    cpu: str | None = None
    memory: str | None = None
    gpus: int = 0
    replicas: str = "1"
    assignments: Sequence[str] = ()
    api_key_secret: str | None = None

    def __post_init__(self) -> None:
        values.storage_uri(self.storage)
        values.service_name(self.name)
        if self.cpu is not None:
            values.cpu_quantity(self.cpu)
        if self.memory is not None:
            values.memory_quantity(self.memory)
        if self.image is not None:
            values.image_name(self.image)
        if self.api_key_secret is not None:
            values.secret_name(self.api_key_secret)
        for assignment in self.assignments:
            values.check_text(assignment, "--set")
        self._check_mode()
        if self.on_torchserve:
            self._check_torchserve()
        else:
            self._check_device()

    @property
    def on_torchserve(self) -> bool:
        return self.runtime == "torchserve"

    @property
    def on_knative(self) -> bool:
        return self.mode == "knative"

    @property
    def is_grpc(self) -> bool:
        return self.protocol == "grpc-v2"

    @property
    def size(self) -> tuple[str, str]:
        cpu, memory = DEFAULT_SIZES[self.runtime]
        return self.cpu or cpu, self.memory or memory

    @property
    def config(self) -> ModelConfig:
        return ModelConfig().with_assignments(self.assignments)

    def _check_mode(self) -> None:
        least, _ = values.replica_range(self.replicas)
        if least == 0 and not self.on_knative:
            raise SetupError("Only Knative scales to zero. Add --mode knative, or start from 1.")
        if self.config.settings.timeout > KNATIVE_LONGEST_TIMEOUT and self.on_knative:
            raise SetupError(
                f"Knative refuses a timeout over {KNATIVE_LONGEST_TIMEOUT} seconds. Lower it, or "
                "use --mode standard."
            )

    def _check_device(self) -> None:
        device = self.config.settings.device
        kind, _, index = device.partition(":")
        if kind == "mps" or (kind == "cpu" and self.gpus):
            raise SetupError(f"device={device} does not suit --gpus {self.gpus}. Leave device out.")
        if kind == "cuda" and int(index or 0) >= self.gpus:
            raise SetupError(f"device={device} needs --gpus {int(index or 0) + 1} or more.")

    def _check_torchserve(self) -> None:
        if self.assignments:
            raise SetupError(
                "On TorchServe the archive and config.properties hold the settings. Give --set to "
                "`surehand pack` instead."
            )
        if self.api_key_secret:
            raise SetupError("TorchServe's runtime cannot check a key. Use --runtime surehand.")
        if self.storage.startswith("hf://"):
            raise SetupError(
                "TorchServe's runtime cannot serve a model's own files. Upload the folder that "
                "`surehand pack` writes and give its URI, or use --runtime surehand."
            )
        if self.storage.endswith(".mar"):
            raise SetupError(
                "TorchServe's runtime needs more than the archive. Give the folder that holds "
                "config/ and model-store/."
            )
        if self.gpus and self.image and not self.image.endswith("-gpu"):
            raise SetupError(
                "With a GPU, KServe adds -gpu to the tag of TorchServe's image. Give an --image "
                "whose tag ends in -gpu."
            )
