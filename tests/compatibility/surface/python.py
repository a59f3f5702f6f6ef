"""The Python API: names, signatures, exceptions, the ready-made handlers' options, and settings."""

import dataclasses
import inspect
import os
import re
import tempfile
from pathlib import Path
from unittest import mock

import pytest

import surehand
import surehand.testing
from surehand.testing import Client, RequestError, SetupError

from . import about

# Values to try for each setting, written as a user would write them.
SETTINGS = {
    "max_batch_size": "7",
    "max_batch_cost": "448 none",
    "workers": "3 auto",
    "device": "cpu auto",
    "threads": "1",
    "timeout": "2min",
    "chunk_timeout": "500ms",
    "max_items": "9",
    "max_body_bytes": "5MB",
    "max_queue": "11",
    "max_queue_bytes": "1GiB",
    "runtime": "eager compile onnx",
    "precision": "native float32 bfloat16 float16 int8",
    "close_calls": "0.5",
    "log_format": "json text",
    "log_level": "debug warning error info",
}


def api_facts():
    for module in (surehand, surehand.testing):
        for name in module.__all__:
            value, subject = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isclass(value):
                yield from _class_facts(subject, value)
            else:
                yield from about(subject, _signature_facts(value))
    yield from about("surehand.__version__", [type(surehand.__version__).__name__])
    yield from _error_facts(RequestError)


def _class_facts(subject, cls):
    for base in cls.__mro__[1:-1]:
        if _is_exported(base) or base.__module__.partition(".")[0] in ("builtins", "kserve"):
            yield f"{subject}: is a {base.__name__}"
    if inspect.isfunction(cls.__init__):
        yield from about(f"{subject}()", _signature_facts(cls.__init__))
    for name in dir(cls):
        owner = next(each for each in cls.__mro__ if name in vars(each))
        is_inherited = owner is not cls and owner is surehand.Handler
        if name.startswith("_") or is_inherited or not owner.__module__.startswith("surehand"):
            continue
        value = getattr(cls, name)
        if inspect.isroutine(value):
            yield from about(f"{subject}.{name}", _signature_facts(value))
        elif isinstance(value, property):
            yield f"{subject}.{name}: is a property"
        else:
            yield f"{subject}.{name}: = {_shown(value)}"


def _is_exported(cls):
    return any(
        cls.__name__ in module.__all__ and getattr(module, cls.__name__) is cls
        for module in (surehand, surehand.testing)
    )


def _signature_facts(function):
    """A new parameter keeps these facts if it is optional and comes after the positional ones."""
    parameters = [
        each for each in inspect.signature(function).parameters.values() if each.name != "self"
    ]
    required = []
    for position, each in enumerate(parameters, 1):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"takes {each.kind.description} arguments"
            continue
        place = "" if each.kind is each.KEYWORD_ONLY else f" {position}"
        if each.default is each.empty:
            required.append(each.name)
            yield f"{each.kind.description}{place} {each.name}"
        else:
            yield f"{each.kind.description}{place} {each.name} = {_shown(each.default)}"
    call = "await" if inspect.iscoroutinefunction(function) else "call"
    yield f"{call} with ({', '.join(required)})"


def _shown(value):
    """A short form of a value that is the same in every process."""
    text = repr(value)
    return type(value).__name__ if len(text) > 70 or " at 0x" in text else text


def _error_facts(error):
    yield f"error code {error.code}: status {error.status}"
    for subclass in error.__subclasses__():
        if subclass.__module__.startswith("surehand."):
            yield from _error_facts(subclass)


def option_facts():
    """A ready-made handler lists its options when it refuses one, before it needs a model."""
    for name in surehand.__all__:
        handler = getattr(surehand, name)
        if not getattr(handler, "__module__", "").startswith("surehand.models."):
            continue
        listed = re.search(r"choices are: (.*)\.|There are none", _refusal(handler, {"0": 0}))
        assert listed, f"{name} did not list its options"
        for option in re.findall(r"\w+", listed[1] or ""):
            wanted = re.search(r"must be an? (\w+)", _refusal(handler, {option: b""}))
            yield f"{name}: option {option} is {wanted[1]}"


def _refusal(handler, options):
    with tempfile.TemporaryDirectory() as folder:
        # Reranker looks at the architecture before its options.
        Path(folder, "config.json").write_text(
            '{"architectures": ["BertForSequenceClassification"]}'
        )
        try:
            Client(handler, folder, options=options, device="cpu")
        except SetupError as error:
            return str(error)
    pytest.fail(f"{handler.__name__} took the options {options}. Call _check_options in its load.")


def setting_facts():
    for name, texts in SETTINGS.items():
        yield f"{name}: by default {_outcome(name)}"
        for text in texts.split():
            yield f"{name}: {text} {_outcome(name, **{name: text})}"
            variable = f"SUREHAND_{name.upper()}"
            with mock.patch.dict(os.environ, {variable: text}):
                outcome = _outcome(name)
            yield f"{name}: {variable}={text} {outcome}"
    # The release refuses close_calls by itself, as it would an unknown name.
    yield f"close_calls: with int8 {_outcome('close_calls', close_calls=0.5, precision='int8')}"


def _outcome(name, **settings):
    loads = []

    class Echo(surehand.Handler):
        def load(self, model_dir, device):
            loads.append(device)

        def predict(self, items):
            return items

    try:
        return f"gives {getattr(_settings_in(Client(Echo, **settings)), name)!r}"
    except SetupError:
        return "is valid, and needs surehand.accelerate" if loads else "is refused"


def _settings_in(client):
    """No public name shows the settings, so this searches the client, whatever its layout."""
    level = [client]
    for _ in range(4):
        level = [each for holder in level for each in getattr(holder, "__dict__", {}).values()]
        for each in level:
            if dataclasses.is_dataclass(each) and hasattr(each, "max_items"):
                return each
    raise AssertionError("the client holds no settings")
