"""Builds /openapi.json: the routes of each served model, and then those in openapi.yaml."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from urllib.parse import quote

import yaml

from surehand.core.engine.model_info import ModelInfo
from surehand.core.logs import logger
from surehand.core.protocol.events import EVENT_STREAM
from surehand.core.schema.json_schema import (
    DEFINITIONS,
    RESPONSE_ANSWER,
    Schema,
    alternatives,
    any_of,
    array_schema,
    as_json,
    object_schema,
)
from surehand.core.schema.model_schema import ModelSchema
from surehand.server.dialects import NativeDialect
from surehand.server.registry import ServedModel

_SCHEMAS = "#/components/schemas/"
_JSON = "application/json"
_GENERAL_TAG = "Any model"
_FILE = {"type": "string", "format": "binary", "minLength": 1}
_RAW_JSON = {"description": "The body of a Response"}
_RAW_RESPONSE = {"description": "A Response with a status of its own", "content": {"*/*": {}}}
_SCALARS = ("string", "boolean", "integer", "number")
_ELEMENT_TYPES = {"BYTES": "string", "BOOL": "boolean", "FP": "number"}
_CLASSIC = (
    "This handler was written for TorchServe, so it declares no schema. "
    "Send what you would send to TorchServe."
)
_NOT_LOADED = "This model has not loaded yet, so its schema is not known."


def published_schema(model: ServedModel) -> ModelSchema | None:
    """A classic handler has none, and nor has a model that has not loaded."""
    info = model.pool.info
    return info.schema if info and type(model.dialect) is NativeDialect else None


@functools.cache
def _general() -> dict[str, Any]:
    general: dict[str, Any] = yaml.safe_load(Path(__file__).with_name("openapi.yaml").read_bytes())
    for operations in general["paths"].values():
        for operation in operations.values():
            operation["tags"] = [_GENERAL_TAG]
    return general


def document(models: Iterable[ServedModel]) -> dict[str, Any]:
    general = _general()
    tags, paths, schemas = [], {}, {}
    for model in sorted(models, key=lambda each: each.key):
        key = model.key
        description, operations, own_schemas = _describe(model)
        schemas.update(own_schemas)
        tags.append({"name": key, "description": description})
        for kind, path in _paths(model).items():
            if kind in operations:
                names = {"tags": [key], "operationId": f"{_component_prefix(key)}.{kind}"}
                paths[path] = {"post": {**names, **operations[kind]}}
    components = general["components"]
    return {
        **general,
        "tags": [*tags, {"name": _GENERAL_TAG}],
        "paths": {**paths, **general["paths"]},
        "components": {**components, "schemas": {**schemas, **components["schemas"]}},
    }


def _describe(model: ServedModel) -> tuple[str, dict[str, Any], dict[str, Schema]]:
    """Return a model's description, its operations and the schemas that they refer to."""
    info, untyped = model.pool.info, {"predictions": _untyped_operation()}
    if type(model.dialect) is not NativeDialect:
        return _CLASSIC, untyped, {}
    if not info:
        return _NOT_LOADED, untyped, {}
    try:
        routes = _ModelRoutes(_component_prefix(model.key), info)
        return info.schema.description, routes.operations(), routes.schemas
    except Exception:  # A pydantic model may write any schema, which must not hide other models.
        logger.warning("Cannot describe the routes of %s.", model.key, exc_info=True)
        return info.schema.description, untyped, {}


def _component_prefix(key: str) -> str:
    """A component's name has few characters to choose from, and no two models may share one."""
    return "".join(
        each if each.isascii() and (each.isalnum() or each in "_-") else f".{ord(each):x}."
        for each in key
    )


def _paths(model: ServedModel) -> dict[str, str]:
    name, version = (quote(each, safe="") for each in (model.source.name, model.source.version))
    if not model.is_default:
        return {
            "predictions": f"/predictions/{name}/{version}",
            "infer": f"/v2/models/{name}/versions/{version}/infer",
        }
    return {
        "predictions": f"/predictions/{name}",
        "predict": f"/v1/models/{name}:predict",
        "infer": f"/v2/models/{name}/infer",
    }


def _reference(name: str) -> Schema:
    return {"$ref": _SCHEMAS + name}


def _untyped_operation() -> dict[str, Any]:
    form = {**object_schema({"data": _FILE}, ["data"]), "additionalProperties": False}
    bodies = {
        "text/plain": {"type": "string"},
        _JSON: {},
        "multipart/form-data": form,
        "application/octet-stream": _FILE,
    }
    return {
        "summary": "Send a request of any kind",
        "requestBody": {"content": {kind: {"schema": each} for kind, each in bodies.items()}},
        "responses": {"default": {"description": "The handler's answer, of any type"}},
    }


def _responses(general_path: str) -> Any:
    return _general()["paths"][general_path]["post"]["responses"]


def _operation(summary: str, bodies: dict[str, Any], answers: dict[str, Any]) -> dict[str, Any]:
    responses = _responses("/predictions/{model}")
    success = {**responses["200"], "description": "The answers, in the request's form and order"}
    failures = {status: responses[status] for status in ("4XX", "5XX")}
    return {
        "summary": summary,
        "requestBody": {"required": True, "content": bodies},
        "responses": {"200": {**success, "content": answers}, **failures},
    }


def _media(schema: Schema, examples: list[Any]) -> dict[str, Any]:
    return {"schema": schema, **({"example": examples[0]} if examples else {})}


class _ModelRoutes:
    """The operations of one loaded `Handler`, and the schemas that they refer to."""

    def __init__(self, prefix: str, info: ModelInfo) -> None:
        self._prefix, self._info = prefix, info
        self.schemas: dict[str, Schema] = {}
        self._item = self._adopt("Item", info.schema.item)
        self._parameters = self._adopt("Parameters", info.schema.parameters)
        self._answer = self._adopt("Answer", info.schema.answer)
        self._item_kinds = alternatives(info.schema.item, info.schema.item.get("$defs", {}))
        self._needs_parameters = "required" in info.schema.parameters
        made_up = [] if info.examples else [each for item in info.sample for each in as_json(item)]
        examples = info.schema.item.get("examples", made_up)
        self._examples = [] if self._needs_parameters else examples

    def _add(self, name: str, schema: Schema) -> Schema:
        self.schemas[f"{self._prefix}.{name}"] = schema
        return _reference(f"{self._prefix}.{name}")

    def _adopt(self, name: str, schema: Schema) -> Schema:
        """Add a schema that stands alone. Its `$defs` become components, under its own name."""
        moved = f'"{_SCHEMAS}{self._prefix}.{name}.'
        schema = json.loads(json.dumps(schema).replace(f'"{DEFINITIONS}', moved))
        for own_name, definition in schema.pop("$defs", {}).items():
            self._add(f"{name}.{own_name}", definition)
        return self._add(name, schema)

    def operations(self) -> dict[str, Any]:
        items = {**array_schema(self._item), "maxItems": self._info.settings.max_items}
        fields = {
            "instances": items,
            "parameters": self._parameters,
            "on_error": _reference("OnError"),
        }
        request = object_schema(fields, ["instances", *self._required_keys()])
        request = self._add("Request", {**request, "additionalProperties": False})
        fields = {
            "predictions": array_schema(any_of([self._answer, {"type": "null"}])),
            "errors": _reference("ItemErrors"),
        }
        response = self._add("Response", object_schema(fields, ["predictions"]))
        v1_body = _media(request, [{"instances": [each]} for each in self._examples])
        v2_answers = _responses("/v2/models/{model}/infer")["200"]["content"]
        operations = {
            "predictions": self._predictions(v1_body, items, response),
            "predict": _operation(
                "Answer several items, with parameters (KServe's v1 protocol)",
                {_JSON: v1_body},
                {_JSON: {"schema": response}},
            ),
            "infer": _operation(
                "Answer the rows of tensors (the Open Inference Protocol)",
                {_JSON: self._v2_body()},
                v2_answers,
            ),
        }
        if self._info.interface.streams:
            for name in ("predictions", "predict"):
                content = operations[name]["responses"]["200"]["content"]
                content[EVENT_STREAM] = {"schema": {"type": "string"}}
        return operations

    def _predictions(self, v1_body: Schema, items: Schema, v1_response: Schema) -> dict[str, Any]:
        answer = self._info.schema.answer
        kinds = alternatives(answer, answer.get("$defs", {}))
        forms = [self._answer, array_schema(self._answer), v1_response]
        summary = "Answer one item, or several in JSON"
        bodies = self._predictions_bodies(v1_body, items)
        if {} not in kinds and RESPONSE_ANSWER not in kinds:
            return _operation(summary, bodies, {_JSON: {"schema": any_of(forms)}})
        # A `Response` that answers one item is sent as it is, with its own status and type.
        answers = {"*/*": {}, _JSON: {"schema": any_of([*forms, _RAW_JSON])}}
        operation = _operation(summary, bodies, answers)
        operation["responses"] |= dict.fromkeys(["2XX", "3XX"], _RAW_RESPONSE)
        return operation

    def _required_keys(self) -> list[str]:
        return ["parameters"] if self._needs_parameters else []

    def _predictions_bodies(self, v1_body: dict[str, Any], items: Schema) -> dict[str, Any]:
        """A viewer shows the first of these, so the easiest to try comes first."""
        takes, bodies = self._info.interface.items, {}
        takes_anything = not self._info.schema.item.keys() - {"examples"}
        plain = [each for each in self._item_kinds if "contentEncoding" not in each]
        texts = _of_type("string", plain)
        text = texts or {"type": "string"}
        if (texts or takes_anything) and not self._needs_parameters:
            examples = [each for each in self._examples if isinstance(each, str)]
            bodies["text/plain"] = _media(text, examples)
        takes_file = takes.takes_bytes and plain != self._item_kinds
        if takes_file or (takes.takes_text and texts):
            bodies |= self._form(_FILE if takes_file else text)
        if self._needs_parameters:
            return {**bodies, _JSON: v1_body}
        if takes_file or takes_anything:
            bodies["application/octet-stream"] = {"schema": _FILE}
        forms = [v1_body["schema"], items]
        kinds = [each.get("type") for each in self._item_kinds]
        if all(kind not in ("array", "object", None) for kind in kinds):
            forms.append(self._item)
        elif any(kind != "array" for kind in kinds):
            # A list is many items, and an object with one of these keys is a whole request.
            requests = [{"type": "object", "required": [key]} for key in ("instances", "inputs")]
            forms.append({"allOf": [self._item], "not": any_of([{"type": "array"}, *requests])})
        json_body = {_JSON: {**v1_body, "schema": any_of(forms)}}
        is_json_easiest = self._examples and not isinstance(self._examples[0], str)
        return json_body | bodies if is_json_easiest else bodies | json_body

    def _form(self, data: Schema) -> dict[str, Any]:
        """The field `data` is the item, and the other fields are parameters."""
        parameters = self.schemas[f"{self._prefix}.Parameters"]
        fields = {name: _form_field(each) for name, each in parameters["properties"].items()}
        # A handler that could take the whole form as an object gets it so.
        if "data" in fields or self._info.interface.items.takes_object(["data", *fields]):
            fields = {}
        scalars = {name: field for name, field in fields.items() if field}
        required = parameters.get("required", [])
        if not scalars.keys() >= set(required):
            return {}
        form = object_schema({"data": data, **scalars}, ["data", *required])
        # OpenAPI would send a list as a part for each element, and the server takes one of JSON.
        in_json = [name for name in fields if name not in scalars]
        media = {"schema": {**form, "additionalProperties": False}, "x-json-fields": in_json}
        return {"multipart/form-data": media}

    def _v2_body(self) -> dict[str, Any]:
        schema, general = self._info.schema, _general()["components"]["schemas"]["V2Request"]
        own = self.schemas[f"{self._prefix}.Parameters"]
        binary = {"binary_data_output": {"type": "boolean"}}
        fields = {
            **general["properties"],
            "parameters": {**own, "properties": {**own["properties"], **binary}},
        }
        if schema.inputs:
            tensors = [_tensor_schema(each, self._element(each)) for each in schema.inputs]
            fields["inputs"] = {**array_schema({}, len(tensors)), "prefixItems": tensors}
        request = object_schema(fields, ["inputs", *self._required_keys()])
        examples = [_v2_example(schema.inputs, each) for each in self._examples[:1]]
        return _media(self._add("InferRequest", request), [each for each in examples if each])

    def _element(self, tensor: dict[str, Any]) -> Schema:
        """Describe one value of an input, with the constraints that the item's schema has on it."""
        if "parameters" in tensor:
            return {"type": "string", "contentMediaType": _JSON, "contentSchema": self._item}
        kind = _ELEMENT_TYPES.get(tensor["datatype"].rstrip("123468"), "integer")
        definitions = self._info.schema.item.get("$defs", {})
        parts = [each.get("properties", {}).get(tensor["name"], each) for each in self._item_kinds]
        for _ in tensor["shape"][1:]:
            parts = [
                row.get("items", {}) for each in parts for row in alternatives(each, definitions)
            ]
        found = (each for part in parts for each in alternatives(part, definitions))
        return _of_type(kind, found) or {"type": kind}


def _of_type(kind: str, schemas: Iterable[Schema]) -> Schema:
    """Join those that have this type, and drop what belongs to the whole item."""
    return any_of(
        {key: value for key, value in each.items() if key not in ("examples", "$defs")}
        for each in schemas
        if each.get("type") == kind
    )


def _form_field(parameter: Schema) -> Schema | None:
    """Return None unless it is a scalar. A form leaves a field out instead of sending null."""
    rest = {key: value for key, value in parameter.items() if (key, value) != ("default", None)}
    members = [each for each in rest.pop("anyOf", []) if each != {"type": "null"}]
    is_scalar = all(each.get("type") in _SCALARS for each in members or [rest])
    return {**any_of(members), **rest} if is_scalar else None


def _tensor_schema(tensor: dict[str, Any], element: Schema) -> Schema:
    any_size = {"type": "integer", "minimum": 0}
    sizes = [any_size if size < 0 else {"const": size} for size in tensor["shape"]]
    fields = {
        "name": {"const": tensor["name"]},
        "datatype": {"const": tensor["datatype"]},
        "shape": {**array_schema(any_size, len(sizes)), "prefixItems": sizes},
        "data": {**array_schema(element), "description": "As many values as the shape holds"},
    }
    return object_schema(fields, fields)


def _v2_example(tensors: list[dict[str, Any]], item: Any) -> dict[str, Any] | None:
    inputs = []
    for tensor in tensors:
        name, is_json = tensor["name"], "parameters" in tensor
        row = item.get(name) if isinstance(item, dict) and not is_json else item
        shape = [1]
        data: list[Any] = [json.dumps(row) if is_json else row]
        while data and all(isinstance(each, list) for each in data):
            shape.append(len(data[0]))
            data = [value for each in data for value in each]
        if len(shape) != len(tensor["shape"]) or None in data:
            return None
        inputs.append({"name": name, "datatype": tensor["datatype"], "shape": shape, "data": data})
    return {"inputs": inputs} if inputs else None
