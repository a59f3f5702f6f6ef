"""Every key that TorchServe 0.12 reads, and its type. A test compares these with the jar."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache


@dataclass(frozen=True, eq=False)
class ValueType:
    wanted: str
    pattern: str = ".*"
    otherwise: str = ""
    """What TorchServe does with a value that does not match."""
    is_fatal: bool = False
    largest: int | None = None

    def accepts(self, text: str) -> bool:
        if not (match := re.fullmatch(self.pattern, text, re.DOTALL)):
            return False
        number = match.groupdict().get("number")
        return not (number and self.largest) or abs(int(number)) <= self.largest


_NUMBER = r"(?P<number>[+-]?[0-9]{1,30})"
_THROWS = 'TorchServe fails with "For input string" as soon as it needs the value'
_FALSE = "TorchServe reads it as false"
INT = ValueType("a whole number", _NUMBER, _THROWS, True, 2**31 - 1)
RARELY_READ_INT = ValueType("a whole number", _NUMBER, _THROWS, False, 2**31 - 1)
LONG = ValueType("a whole number", _NUMBER, _THROWS, True, 2**63 - 1)
PORT = ValueType("a port number", r"\+?(?P<number>[0-9]{1,5})", "TorchServe stops", True, 65535)
MINUTES = ValueType(
    "a number", r"\s*[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?\s*", "TorchServe uses 60"
)
# TorchServe reads anything but "true" as false, so "no", "off" and "0" work as meant.
BOOL = ValueType("true or false", r"(?i)true|[\s\"']*(false|no|off|0)\b.*", _FALSE)
WORKER_BOOL = ValueType(
    "true or false, in lower case", r"true|(?i:[\s\"']*(false|no|off|0)\b.*)", _FALSE
)
ADDRESS = ValueType(
    "like http://127.0.0.1:8080",
    r"(?i)https?://(?P<host>[^:^/\s]+)(:(?P<number>[0-9]{1,5}))?|unix:/.*",
    'TorchServe stops with "Invalid binding address"',
    True,
    65534,
)
HOST = ValueType(
    "a host alone, such as 127.0.0.1",
    r"[\w.-]*|\[?[\w.]*:[\w.]*:[\w.:%]*\]?",
    "TorchServe stops with an UnknownHostException",
    True,
)
ENVELOPE = ValueType(
    "body, json, kserve or kservev2", "body|json|kserve|kservev2|", "no worker starts"
)
METRICS_MODE = ValueType("log or prometheus", r"(?i)\s*(log|prometheus)\s*", "TorchServe uses log")
RUNTIME = ValueType("python, python3 or LSP", "python3?|LSP", "TorchServe stops", True)
TEXT, PATH, JSON = ValueType("text"), ValueType("a path"), ValueType("JSON")

_KEYS_BY_KIND = {
    INT: """default_workers_per_model default_response_timeout default_startup_timeout
        job_queue_size max_request_size max_response_size number_of_gpu
        number_of_netty_threads netty_client_threads metric_time_interval""",
    RARELY_READ_INT: "unregister_model_timeout io_ratio",
    LONG: """grpc_inference_max_connection_age_ms grpc_inference_max_connection_age_grace_ms
        grpc_management_max_connection_age_ms grpc_management_max_connection_age_grace_ms""",
    PORT: "grpc_inference_port grpc_management_port initial_worker_port initial_distribution_port",
    MINUTES: "token_expiration_min",
    BOOL: """enable_grpc_ssl disable_token_authorization enable_model_api use_env_allowed_urls
        enable_envvars_config install_py_dep_per_model limit_max_image_pixels use_native_io
        prefer_direct_buffer enable_metrics_api model_metrics_auto_detect disable_system_metrics
        async_logging cpu_launcher_enable ts_open_inference_protocol debug""",
    WORKER_BOOL: "decode_input_request ipex_enable ipex_gpu_enable",
    ADDRESS: "inference_address management_address metrics_address",
    HOST: "grpc_inference_address grpc_management_address",
    ENVELOPE: "service_envelope",
    METRICS_MODE: "metrics_mode",
    PATH: """private_key_file certificate_file keystore model_store workflow_store metrics_config
        cpp_log_config model_server_home python plugins_path""",
    TEXT: """keystore_pass keystore_type cors_allowed_origin cors_allowed_methods
        cors_allowed_headers allowed_urls blacklist_env_vars load_models default_service_handler
        system_metrics_cmd cpu_launcher_args ts_header_key_sequence_id ts_header_key_sequence_start
        ts_header_key_sequence_end version vmargs tsConfigFile""",
    JSON: "models model_snapshot",
}
PROPERTIES = {key: kind for kind, keys in _KEYS_BY_KIND.items() for key in keys.split()}
MMS_ONLY = ("preload_model", "default_response_timeout_seconds")
_SHARED_WITH_MMS = """debug inference_address management_address load_models blacklist_env_vars
    default_workers_per_model default_response_timeout unregister_model_timeout
    number_of_netty_threads netty_client_threads job_queue_size number_of_gpu async_logging
    cors_allowed_origin cors_allowed_methods cors_allowed_headers decode_input_request keystore
    keystore_pass keystore_type certificate_file private_key_file max_request_size
    max_response_size default_service_handler model_server_home model_store prefer_direct_buffer
    use_native_io io_ratio metric_time_interval enable_envvars_config vmargs plugins_path"""
MMS_PROPERTIES = {*MMS_ONLY, "NUM_WORKERS", *_SHARED_WITH_MMS.split()}
"""The keys that Multi Model Server 1.1.11 reads."""
JSON_KEYS = ("models", "model_snapshot")
LAUNCHER_KEYS = ("vmargs", "plugins_path", "model_store")
"""The `torchserve` command reads these itself, as plain `key=value` lines."""
_WITHOUT_VARIABLE = """use_native_io io_ratio metric_time_interval enable_envvars_config models
    model_snapshot version system_metrics_cmd use_env_allowed_urls python vmargs plugins_path
    tsConfigFile"""
_ODD_VARIABLES = {"token_expiration_min": "TS_TOKEN_EXPIRATION_TIME_MIN"}

MODEL_NUMBERS = (
    *("minWorkers", "maxWorkers", "batchSize"),
    *("maxBatchDelay", "responseTimeout", "startupTimeout"),
)
MODELS_FIELDS = {**dict.fromkeys(MODEL_NUMBERS, INT), "runtimeType": RUNTIME}
SNAPSHOT_FIELDS = {**MODELS_FIELDS, "defaultVersion": BOOL, "marName": TEXT, "parallelLevel": INT}
SNAPSHOT_REQUIRED = ("defaultVersion", "marName", *MODEL_NUMBERS[:4])
SNAPSHOT_TOP = {"name": TEXT, "modelCount": INT, "created": LONG, "models": JSON}

YAML_KEYS: dict[str, type | tuple[str, ...]] = {
    **dict.fromkeys((*MODEL_NUMBERS, "jobQueueSize", "parallelLevel", "maxNumSequence"), int),
    **dict.fromkeys(("maxRetryTimeoutInSec", "clientTimeoutInMills", "sequenceMaxIdleMSec"), int),
    **dict.fromkeys(("sequenceTimeoutMSec", "maxSequenceJobQueueSize"), int),
    **dict.fromkeys(("useJobTicket", "useVenv", "asyncCommunication"), bool),
    **dict.fromkeys(("continuousBatching", "sequenceBatching"), bool),
    "deviceType": ("cpu", "gpu"),
    "parallelType": ("pp", "tp", "pptp", "custom"),
    "deviceIds": list,
    "torchrun": dict,
}
TORCHRUN_KEYS: dict[str, type | tuple[str, ...]] = {
    **dict.fromkeys(("nnodes", "nproc-per-node", "monitor-interval", "node-rank"), int),
    **dict.fromkeys(("rdzv-backend", "rdzv-endpoint", "rdzv-conf"), str),
    "OMP_NUMBER_THREADS": int,
}

# Other names that people give to a model's settings, in lower case and without punctuation.
_OTHER_NAMES = {
    **dict.fromkeys(("workers", "numworkers", "numberofworkers", "initialworkers"), "minWorkers"),
    "minworker": "minWorkers",
    "maxworker": "maxWorkers",
    "batchdelay": "maxBatchDelay",
}


def variable_for(key: str) -> str | None:
    """The environment variable that overrides a key when `enable_envvars_config` is on."""
    if key in _WITHOUT_VARIABLE.split():
        return None
    return _ODD_VARIABLES.get(key, f"TS_{key.removeprefix('ts_').upper()}")


def same_name(name: str, known: Iterable[str]) -> str | None:
    """The known name that matches `name` apart from case, spacing or invisible characters."""
    by_letters = _by_letters(tuple(known))
    letters = _letters(name)
    other = _letters(_OTHER_NAMES.get(letters, letters.removeprefix("ts")))
    return by_letters.get(letters) or by_letters.get(other) or by_letters.get(f"ts{letters}")


@cache
def _by_letters(names: tuple[str, ...]) -> dict[str, str]:
    return {_letters(name): name for name in names}


def _letters(name: str) -> str:
    return re.sub("[^a-z0-9]", "", name[:100].lower())
