"""The values that TorchServe 0.12 uses when no file sets them."""

from __future__ import annotations

from surehand.adapters.torchserve.wire import MAX_MESSAGE_BYTES

MODEL_VERSION = "1.0"
RUNTIME = "python"

BATCH_SIZE = 1
MAX_BATCH_DELAY = 100  # milliseconds
RESPONSE_TIMEOUT = 120  # seconds
STARTUP_TIMEOUT = 120  # seconds
JOB_QUEUE_SIZE = 100
MAX_REQUEST_SIZE = MAX_MESSAGE_BYTES
MODEL_SETTINGS = {
    "batchSize": BATCH_SIZE,
    "maxBatchDelay": MAX_BATCH_DELAY,
    "responseTimeout": RESPONSE_TIMEOUT,
    "startupTimeout": STARTUP_TIMEOUT,
    "jobQueueSize": JOB_QUEUE_SIZE,
}

HOST = "127.0.0.1"
HTTP_PORTS = {"inference": 8080, "management": 8081, "metrics": 8082}
GRPC_PORTS = {"inference": 7070, "management": 7071}
SCHEME_PORTS = {
    "http": {**HTTP_PORTS, "inference": 80},
    "https": {"inference": 443, "management": 8444, "metrics": 8445},
}
"""The port of each API when the config gives an address that has none."""

FIRST_WORKER_ID = 9000

BUILT_IN_HANDLERS = """base_handler dali_handler dali_image_classifier densenet_handler
    image_classifier image_segmenter object_detector text_classifier text_handler trt_llm_handler
    vision_handler vllm_handler""".split()  # noqa: SIM905
