"""The classic handler of a SageMaker model. It calls the functions of the model's script."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from surehand.classic.entry_point import add_to_path
from surehand.classic.sagemaker import defaults, formats, toolkit
from surehand.core.devices.resources import is_out_of_memory
from surehand.core.errors import SetupError, counted, quote
from surehand.core.logs import logger
from surehand.torchserve_files.sagemaker import CODE, PROGRAM_VARIABLE, script_module

_ARGUMENTS = {
    "pre_model_fn": ("model_dir",),
    "model_fn": ("model_dir",),
    "model_warmup_fn": ("model_dir", "model"),
    "transform_fn": ("model", "body", "content_type", "accept"),
    "input_fn": ("body", "content_type"),
    "predict_fn": ("data", "model"),
    "output_fn": ("prediction", "accept"),
}
_STEPS = ("input_fn", "predict_fn", "output_fn")


class SageMakerService:
    def initialize(self, context: Any) -> None:
        model_dir = context.system_properties["model_dir"]
        script = _import_script(Path(model_dir, CODE))
        own = {name: function for name in _ARGUMENTS if (function := getattr(script, name, None))}
        if "transform_fn" in own and (steps := [name for name in _STEPS if name in own]):
            raise SetupError(
                f"The script has both transform_fn and {steps[0]}. Keep transform_fn alone, or "
                "input_fn, predict_fn and output_fn."
            )
        functions = {name: getattr(defaults, name) for name in ("model_fn", *_STEPS)} | own
        self._functions = {name: _bound(name, each, context) for name, each in functions.items()}
        self._default_accept = os.environ.get("SAGEMAKER_DEFAULT_INVOCATIONS_ACCEPT", formats.JSON)
        if prepare := self._functions.get("pre_model_fn"):
            prepare(model_dir)
        self._model = self._functions["model_fn"](model_dir)
        if warm_up := self._functions.get("model_warmup_fn"):
            warm_up(model_dir, self._model)

    def handle(self, rows: list[dict[str, Any]], context: Any) -> list[Any]:
        """A script sees one request at a time, so the context shows it that one at index 0."""
        ids, processors = context.request_ids, context.request_processor
        answers = []
        try:
            for index, row in enumerate(rows):
                context.request_ids = {0: ids[index]}
                context.request_processor = [processors[index]]
                answers.append(self._answer(row.get("body"), context))
        finally:
            context.request_ids, context.request_processor = ids, processors
        return answers

    def _answer(self, body: Any, context: Any) -> Any:
        headers = context.get_all_request_header(0)
        content_type, accept = _header(headers, "content-type"), _header(headers, "accept")
        if not accept or accept == formats.ANY:
            accept = self._default_accept
        try:
            # As in the toolkit, a type with a charset is not decoded. Scripts rely on that.
            body = body.decode() if content_type in formats.TEXT_TYPES else body
            result = self._transform(body, content_type, accept)
            answer, answer_type = result[:2] if isinstance(result, tuple) else (result, accept)
        except Exception as error:
            if is_out_of_memory(error) or (
                isinstance(error, RuntimeError) and "CUDA" in str(error)
            ):
                raise  # The engine frees the memory, or replaces a worker whose GPU has failed.
            logger.error(
                "The script failed on request %s.", context.get_request_id(), exc_info=True
            )
            status, message = toolkit.status_and_message(error)
            context.set_response_status(status)
            return f"{message}\n".encode(errors="replace")
        context.set_response_content_type(0, answer_type)
        return answer

    def _transform(self, body: Any, content_type: str | None, accept: str) -> Any:
        functions = self._functions
        if transform := functions.get("transform_fn"):
            return transform(self._model, body, content_type, accept)
        data = functions["input_fn"](body, content_type)
        return functions["output_fn"](functions["predict_fn"](data, self._model), accept)


def _import_script(code: Path) -> ModuleType | None:
    add_to_path(code)
    toolkit.provide_if_missing()
    name = script_module()
    if importlib.util.find_spec(name):
        return importlib.import_module(name)
    if any(code.glob("*.py")):  # The defaults would answer, but not as the model's author meant.
        raise SetupError(
            f"The model has no {quote(f'{CODE}/{name}.py')}. Set {PROGRAM_VARIABLE} to the name "
            "of its script."
        )
    return None


def _bound(name: str, function: Callable[..., Any], context: Any) -> Callable[..., Any]:
    """Pass the context to a function that has one parameter more than it needs."""
    wanted, count = _ARGUMENTS[name], len(inspect.signature(function).parameters)
    if count == len(wanted) + 1:
        return lambda *arguments: function(*arguments, context)
    if count != len(wanted):
        raise SetupError(
            f"{name} has {counted(count, 'parameter')}. Define it as {name}({', '.join(wanted)}), "
            "with context as one more if it needs that."
        )
    return function


def _header(headers: dict[str, Any], name: str) -> str | None:
    """The context lists the request's fields among its headers, each as a dict."""
    values = (value for key, value in headers.items() if key.lower() == name)
    return next((value for value in values if isinstance(value, str)), None)
