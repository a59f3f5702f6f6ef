"""The route table, read without a server. tests/hosts and tests/classic send real requests."""

import re

import pytest
import yaml
from hypothesis import example, given
from hypothesis import strategies as st

from support.servers import REPO
from surehand.server.routes import Inference, matching_routes

METHODS = ["GET", "HEAD", "POST", "PUT", "DELETE", "PATCH", "OPTIONS"]
SEGMENTS = [
    *("predictions", "explanations", "models", "v1", "v2", "versions", "infer", "predict"),
    *("ready", "health", "ping", "invoke", "m", "m:predict", "m:1:explain", "", "\n"),
]
paths = st.lists(st.sampled_from(SEGMENTS), max_size=6).map(lambda each: "/" + "/".join(each))


def inference_routes(method, path):
    return [
        (route.resolve.dialect.__name__, route.resolve.wire_format.name, parameters)
        for route, parameters in matching_routes(method, path)
        if isinstance(route.resolve, Inference)
    ]


@pytest.mark.parametrize(
    ("method", "path", "native", "classic"),
    [
        ("POST", "/predictions/m", ("PREDICTIONS", {}), ("PREDICTIONS", {})),
        ("PUT", "/predictions/m/2.0/", *[("PREDICTIONS", {"version": "2.0"})] * 2),
        ("GET", "/predictions/m/2/a/b", None, ("PREDICTIONS", {"version": "2", "rest": "a/b"})),
        ("POST", "/v1/models/m:predict", ("V1", {}), ("V1", {})),
        ("POST", "/v1/models/m:1.0:predict", None, ("V1", {})),
        ("POST", "/v2/models/m/infer", ("V2", {}), ("V2", {})),
        ("POST", "/v2/models/m/versions/3/infer", ("V2", {"version": "3"}), None),
        ("POST", "/m/2/predict", None, ("PREDICTIONS", {"version": "2"})),
        ("POST", "/v2/models/m:1/infer", None, ("V2", {})),
        ("OPTIONS", "/predictions/m", None, None),
        ("POST", "/models/m/predict", None, None),
        ("POST", "/v2/repository/models/m/unload", None, None),
    ],
)
def test_which_dialects_have_a_path(method, path, native, classic):
    expected = [("NativeDialect", native), ("ClassicDialect", classic)]
    assert inference_routes(method, path) == [
        (dialect, found[0], {"name": "m", **found[1]}) for dialect, found in expected if found
    ]


@given(st.sampled_from(METHODS), paths)
@example("GET", "/v1/models/predict")
@example("GET", "/v2/models/m/ready")
def test_a_request_that_needs_no_key_is_a_read_that_runs_no_model(method, path):
    matches = matching_routes(method, path)
    is_public = bool(matches) and matches[0][0].is_public
    runs_a_model = bool(matches) and isinstance(matches[0][0].resolve, Inference)
    assert not is_public or (method in ("GET", "HEAD") and not runs_a_model)


@given(st.sampled_from(METHODS), paths)
@example("POST", "/v1/models/m:1:explain")
def test_a_path_names_only_a_model_that_it_holds(method, path):
    names = {parameters.get("name", "m") for _, parameters in matching_routes(method, path)}
    assert names <= {*path.split("/"), "m"}


def test_each_route_in_the_openapi_description_is_in_the_table():
    described = yaml.safe_load((REPO / "src/surehand/server/openapi.yaml").read_text())["paths"]
    routes = [
        (method.upper(), re.sub(r"\{\w+\}", "m", path))
        for path, operations in described.items()
        for method in operations
        if method.upper() in METHODS
    ]
    assert ("POST", "/predictions/m") in routes
    assert [route for route in routes if not matching_routes(*route)] == []
