"""Validates the arguments of `surehand manifest`. A cluster would report mistakes late or never."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal

from surehand.core.errors import SetupError, quote, suggest
from surehand.core.model_config import ModelConfig

KNATIVE_MAX_TIMEOUT = 600  # This is the default of Knative's max-revision-timeout-seconds.
# The default cores and memory. `surehand config --profile kserve` assumes TorchServe's.
DEFAULT_SIZES = {"surehand": ("2", "4Gi"), "torchserve": ("1", "2Gi")}

# KServe before 0.16 knows only the last two, which later versions read as the first two.
MODE_NAMES = {
    "standard": "Standard",
    "knative": "Knative",
    "rawdeployment": "RawDeployment",
    "serverless": "Serverless",
}

_MAX_LABEL_LENGTH = 63  # This limits a Kubernetes label, and each part of a host name.
_MAX_TEXT_LENGTH = 4096
_MIN_MEMORY = 128 * 2**20
_MEMORY_UNITS = {"M": 10**6, "G": 10**9, "T": 10**12, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40}
_NUMBER = r"[0-9]{1,6}(?:\.[0-9]{1,3})?"
_LABEL = r"[a-z0-9](?:[-a-z0-9]*[a-z0-9])?"
_IMAGE_PART = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_IMAGE = re.compile(
    rf"(?:[A-Za-z0-9][A-Za-z0-9.-]*(?::[0-9]+)?/)?{_IMAGE_PART}(?:/{_IMAGE_PART})*"
    r"(?::\w[\w.-]{0,127})?(?:@sha256:[0-9a-f]{64})?",
    re.ASCII,
)
_HUB_SCHEMES = ("hf", "modelscope")
_IMAGE_SCHEMES = ("oci", "oci+native", "oci+fetch")
_AZURE_SCHEMES = ("abfs", "abfss", "wasb", "wasbs", "az", "azure")
# These are the controller's SupportedStorageURIPrefixList, and its default storage container's.
_STORAGE_FORMS = {
    "s3": "BUCKET/FOLDER",
    "gs": "BUCKET/FOLDER",
    "pvc": "CLAIM/FOLDER",
    **dict.fromkeys(_HUB_SCHEMES, "OWNER/MODEL"),
    **dict.fromkeys(_IMAGE_SCHEMES, "REGISTRY/IMAGE:TAG"),
    "https": "HOST/FILE",
    "http": "HOST/FILE",
    "hdfs": "FOLDER",
    "webhdfs": "FOLDER",
}


@dataclass(frozen=True)
class ServiceSpec:
    """The options of one InferenceService. Creating it raises a SetupError for a bad value."""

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
    revision: str | None = None
    service_account: str | None = None
    canary: int | None = None

    def __post_init__(self) -> None:
        storage_uri(self.storage)
        self._check_revision()
        service_name(self.name, self._max_name_length)
        if self.cpu is not None:
            cpu_quantity(self.cpu)
        if self.memory is not None:
            memory_quantity(self.memory)
        if self.image is not None:
            image_name(self.image)
        if self.api_key_secret is not None:
            secret_name(self.api_key_secret)
        if self.service_account is not None:
            service_account_name(self.service_account)
        for assignment in self.assignments:
            check_text(assignment, "--set")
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
        return self.mode in ("knative", "serverless")

    @property
    def uri(self) -> str:
        if self.revision is None:
            return self.storage
        return f"{self.storage.removesuffix(':')}:{self.revision}"

    @property
    def is_from_a_hub(self) -> bool:
        return self.storage.partition("://")[0] in _HUB_SCHEMES

    @property
    def is_untrusted(self) -> bool:
        """Whether the server must run none of the code in the folder that KServe mounts."""
        return self.is_from_a_hub and self.config.options.get("trust_remote_code") is not True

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

    def warnings(self) -> Iterator[str]:
        """Describe what may go wrong with this service, depending on the cluster or the callers."""
        if self.on_torchserve and self.is_grpc:
            yield (
                "with grpc-v2, the wrapper in TorchServe's image drops a request's parameters "
                "without an error, and passes on only one text or file. Use --protocol v2, or "
                "--runtime surehand."
            )
        if self.canary is not None and self.canary < 100:
            yield (
                f"--canary splits traffic only if {self.name} is already running in Knative mode. "
                "A new service sends all of it to this model."
            )
        room = _MAX_LABEL_LENGTH - len(f"{self.name}-predictor-")
        if room < len("default") and not self.on_knative:
            yield (
                "KServe names the host NAME-predictor-NAMESPACE, so this service starts only in a "
                f"namespace of up to {room} characters. For any other, shorten --name."
            )

    @property
    def _max_name_length(self) -> int:
        # Knative's service is NAME-predictor. Other pods have the label isvc.NAME-predictor.
        return _MAX_LABEL_LENGTH - len("-predictor" if self.on_knative else "isvc.-predictor")

    def _check_revision(self) -> None:
        if self.revision is None:
            return
        if not self.is_from_a_hub:
            raise SetupError("--revision goes with a model on a hub, such as hf://OWNER/MODEL.")
        if self.storage.rpartition("/")[2].partition(":")[2]:
            raise SetupError(f"{quote(self.storage)} names a revision. Leave out --revision.")
        if not re.fullmatch(r"\w[\w.+-]{0,200}", self.revision):
            raise SetupError(
                f"--revision: KServe cannot read {quote(self.revision)}. Give a commit, or a "
                "branch or tag that has no slash."
            )

    def _check_mode(self) -> None:
        minimum, _ = replica_range(self.replicas)
        if minimum == 0 and not self.on_knative:
            raise SetupError("Only Knative scales to zero. Add --mode knative, or start from 1.")
        if self.canary is not None and not self.on_knative:
            raise SetupError(
                "--canary needs a service in Knative mode. In any other, KServe ignores it and "
                "sends all traffic to the new model. Add --mode knative, or deploy the new model "
                "under another --name."
            )
        if self.config.settings.timeout > KNATIVE_MAX_TIMEOUT and self.on_knative:
            raise SetupError(
                f"Knative refuses a timeout over {KNATIVE_MAX_TIMEOUT} seconds. Lower it, or "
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
        if self.is_from_a_hub:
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


def check_text(text: str, origin: str) -> str:
    if len(text) > _MAX_TEXT_LENGTH:
        raise SetupError(f"{origin} is over {_MAX_TEXT_LENGTH:,} characters. Shorten it.")
    if "{{" in text:
        raise SetupError(
            f"{origin}: {quote(text)} has two opening braces in a row, which KServe reads as a "
            "template. Fill in the value, or part the braces."
        )
    if re.search("[\0\ud800-\udfff]", text):
        raise SetupError(f"{origin}: {quote(text)} is not text. Give it in UTF-8, without NUL.")
    return text


def service_name(name: str, max_length: int) -> str:
    if len(name) > max_length or not re.fullmatch(rf"(?=[a-z]){_LABEL}", name):
        suggestion = "-".join(re.findall("[a-z0-9]+", name.lower())).lstrip("0123456789-")
        raise SetupError(
            f"--name: {quote(name)} cannot name a service. Use up to {max_length} small "
            "letters, digits and dashes, with a letter first and no dash last, such as "
            f"{suggestion[:max_length].rstrip('-') or 'news'}."
        )
    return name


def _is_object_name(name: str) -> bool:
    return len(name) <= 253 and bool(re.fullmatch(rf"{_LABEL}(?:\.{_LABEL})*", name))


def service_account_name(name: str) -> str:
    if not _is_object_name(name):
        raise SetupError(
            f"--service-account: {quote(name)} cannot name a Kubernetes ServiceAccount. Use small "
            "letters, digits, dashes and dots, such as model-reader. A cloud's role or account "
            "goes in an annotation of the ServiceAccount."
        )
    return name


def secret_name(name: str) -> str:
    if not _is_object_name(name):
        # The message leaves the value out, because it may be the key itself.
        raise SetupError(
            "--api-key-secret takes the name of a Secret, not the key: small letters, digits, "
            "dashes and dots, such as news-key."
        )
    return name


def image_name(image: str) -> str:
    if len(image) > 500 or not _IMAGE.fullmatch(image):
        raise SetupError(
            f"--image: {quote(image)} is not an image's name. Write REGISTRY/NAME:TAG, with the "
            "name in small letters and no https://."
        )
    return image


def storage_uri(uri: str) -> str:
    scheme, separator, rest = uri.partition("://")
    place, _, path = rest.partition("/")
    if not separator or scheme == "file":
        raise SetupError(
            f"{quote(uri)} is not a place that a cluster can reach. Upload the model and give its "
            "URI, such as s3://BUCKET/FOLDER, pvc://CLAIM/FOLDER or hf://OWNER/MODEL."
        )
    if scheme not in _STORAGE_FORMS:
        advice = suggest(scheme, _STORAGE_FORMS)
        if scheme in _AZURE_SCHEMES:
            advice = "For Azure, write https://ACCOUNT.blob.core.windows.net/CONTAINER/FOLDER."
        raise SetupError(f"KServe has no storage called {quote(scheme)}. {advice}")
    if "@" in place.partition("@sha256:")[0]:
        raise SetupError(
            "STORAGE has a login in it, which anyone who can read the service would see. Put the "
            "login in a Secret of a service account, and name that with --service-account."
        )
    check_text(uri, "STORAGE")
    if not uri.isprintable() or uri != uri.strip():
        raise SetupError(f"{quote(uri)} has a stray space or hidden character. Remove it.")
    form = f"{scheme}://{_STORAGE_FORMS[scheme]}"
    needs_place = "hdfs" not in scheme
    needs_path = scheme in (*_HUB_SCHEMES, "http", "https")
    if not rest or (needs_place and not place) or (needs_path and not path):
        raise SetupError(f"{quote(uri)} is incomplete. Write {form}.")
    if scheme in _HUB_SCHEMES and not re.fullmatch("[^/@:]+(:[^/]*)?", path):
        raise SetupError(
            f"KServe cannot read {quote(uri)}. Write {form} or {form}:REVISION, and no more."
        )
    if scheme in _IMAGE_SCHEMES and not _IMAGE.fullmatch(rest):
        raise SetupError(f"{quote(uri)} names no image. Write {form}, with IMAGE in small letters.")
    if scheme == "pvc" and path.endswith(".mar"):
        raise SetupError(f"KServe mounts {quote(uri)} as a folder. Give the folder that holds it.")
    return uri


def cpu_quantity(text: str) -> str:
    if not re.fullmatch(rf"{_NUMBER}|[0-9]{{1,6}}m", text) or not Decimal(text.rstrip("m")):
        raise SetupError(f"--cpu must be cores above 0, such as 2, 0.5 or 500m, not {quote(text)}.")
    return text


def memory_quantity(text: str) -> str:
    match = re.fullmatch(rf"({_NUMBER})([MGT]i?)", text)
    if not match:  # Kubernetes itself would accept 512m, and read it as half a byte.
        raise SetupError(
            "--memory must be a number and a unit as Kubernetes spells it, such as 4Gi or 512Mi, "
            f"not {quote(text)}."
        )
    if Decimal(match[1]) * _MEMORY_UNITS[match[2]] < _MIN_MEMORY:
        raise SetupError(f"--memory: no server starts in {text}. Give 128Mi or more, such as 4Gi.")
    return text


def replica_range(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,5})(?:-([0-9]{1,5}))?", text)
    minimum, maximum = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
    if maximum < max(minimum, 1):
        raise SetupError(
            "--replicas must be a count such as 2, or a rising range such as 1-4, "
            f"not {quote(text)}."
        )
    return minimum, maximum
