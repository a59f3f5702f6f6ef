"""Requests that Schemathesis generates from the OpenAPI description, on both servers."""

import re
import sys

import pytest

from support.servers import REPO, surehand

DESCRIPTION = REPO / "src/surehand/server/openapi.yaml"
CHECKS = [
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_headers_conformance",
    "response_schema_conformance",
]
# TorchServe's front end has no probe for one model, and no versions in its v2 routes.
ONLY_BUILT_IN = ["modelMetadata", "modelReady", "modelReadyV1", "versionReady", "inferVersion"]
# Nor has it the routes of OpenAI's, Cohere's and text-embeddings-inference's clients.
COMPATIBLE_PATHS = "/(completions|embed|embeddings|rerank|transcriptions|models)$"
TORCHSERVE_HOOKS = """
import schemathesis

@schemathesis.hook
def filter_failure(context, failure, case, response):
    # The front end answers a form that it cannot read by itself, with a 500.
    if b"ErrorDataDecoderException" in response.content:
        return False
    # It does not tell the worker the route, so "inputs" that are not tensors get a v1 answer.
    is_v1_body = case.path.endswith("/infer") and "datatype" not in str(case.body)
    return not (is_v1_body and response.status_code == 200)
"""


@pytest.mark.parametrize("host", ["built_in", "torchserve"])
def test_generated_requests_get_no_500_and_the_answers_described(host, request, tmp_path):
    server = request.getfixturevalue(host)
    (tmp_path / "schemathesis.toml").write_text(f'[parameters]\n"path.model" = "{server.name}"\n')
    (tmp_path / "hooks.py").write_text(TORCHSERVE_HOOKS if host == "torchserve" else "")
    left_out = ONLY_BUILT_IN if host == "torchserve" else []
    result = surehand(
        *("run", DESCRIPTION, "--url", server.url, "--checks", ",".join(CHECKS)),
        *("--seed", 1, "--max-examples", 60, "--generation-database", "none", "--no-color"),
        *("--phases", "examples,coverage,fuzzing", "--suppress-health-check", "all"),
        *(f"--exclude-operation-id={name}" for name in left_out),
        *(["--exclude-path-regex", COMPATIBLE_PATHS] if left_out else []),
        command=[sys.executable, "-m", "schemathesis.cli"],
        cwd=tmp_path,
        env={"NO_PROXY": "127.0.0.1", "SCHEMATHESIS_HOOKS": "hooks"},
    )
    assert result.returncode == 0, result.stdout
    assert int(re.search(r"(\d+) generated", result.stdout)[1]) > 200
    assert "Traceback" not in server.log


# JSON Schema cannot say that a tensor's values fill its shape, or that a text holds JSON.
MODEL_HOOKS = """
import itertools, math, schemathesis

@schemathesis.hook
def before_call(context, case, **kwargs):
    if case.path.endswith("/infer"):
        case.body.pop("outputs", None)
        rows = min(2, *(len(each["data"]) for each in case.body["inputs"]))
        for each in case.body["inputs"]:
            each["shape"] = [rows, *(min(size, 4) for size in each["shape"][1:])]
            values = itertools.cycle(['{"value": 1}'] if "trees" in case.path else each["data"])
            each["data"] = list(itertools.islice(values, math.prod(each["shape"])))
"""


def test_what_each_models_schema_allows_is_answered_as_it_says(typed, tmp_path):
    (tmp_path / "hooks.py").write_text(MODEL_HOOKS)
    result = surehand(
        *("run", f"{typed.url}/openapi.json", "--header", f"x-api-key: {typed.key}"),
        *("--checks", ",".join([*CHECKS, "positive_data_acceptance"]), "--mode", "positive"),
        *("--seed", 1, "--max-examples", 25, "--generation-database", "none", "--no-color"),
        *("--phases", "examples,coverage,fuzzing", "--suppress-health-check", "all"),
        *("--exclude-tag", "Any model", "--continue-on-failure"),
        command=[sys.executable, "-m", "schemathesis.cli"],
        cwd=tmp_path,
        env={"NO_PROXY": "127.0.0.1", "SCHEMATHESIS_HOOKS": "hooks"},
    )
    assert result.returncode == 0, result.stdout
    assert int(re.search(r"Tested: (\d+)", result.stdout)[1]) == 19
    assert int(re.search(r"(\d+) generated", result.stdout)[1]) > 400
