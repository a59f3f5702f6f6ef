import sys
import textwrap
import threading
import time
from pathlib import Path

import pytest
import torch
from ts.context import Context

from support.forks import in_forked_child
from support.servers import at_once
from surehand import Handler
from surehand.core.engine.discovery import HandlerFile
from surehand.core.engine.loading import Loader, ModelSpec
from surehand.core.model_config import ModelConfig
from surehand.testing import Client, RequestError, SetupError


def counting(fail_loads=0, fail_calls=0):
    class Counting(Handler):
        examples = ("warm",)
        loads = calls = 0

        def load(self, model_dir, device):
            type(self).loads += 1
            time.sleep(0.02)
            if self.loads <= fail_loads:
                raise OSError("not mounted yet")
            return torch.nn.Dropout()

        def predict(self, items):
            type(self).calls += 1
            assert self.calls > fail_calls
            return items

    return Counting


def loader_of(cls, folder="."):
    return Loader(ModelSpec(lambda: cls, Path(folder), ModelConfig({"device": "cpu"})))


def test_initialize_loads_once_whoever_calls_it_from_however_many_threads(tmp_path):
    cls, context = counting(), Context("model", str(tmp_path), {}, 1, None, "")
    handlers = [cls() for _ in range(10)]
    at_once(lambda handler: handler.initialize(context), handlers * 2)
    assert (cls.loads, cls.calls) == (1, 1)
    assert all(handler.model is handlers[0].model for handler in handlers)


def test_a_failed_load_can_be_tried_again():
    cls = counting(fail_loads=1)
    loader = loader_of(cls)
    with pytest.raises(SetupError, match=r"Counting\.load failed: OSError: not mounted yet"):
        loader.engine()
    assert loader.engine() is loader.engine()
    assert cls.loads == 2


def test_a_failed_warm_up_is_a_failed_start_but_does_not_load_again():
    cls = counting(fail_calls=1)
    loader = loader_of(cls)
    with pytest.raises(SetupError, match=r"failed on its own examples: examples\[0\]"):
        loader.engine()
    loader.engine()
    assert (cls.loads, cls.calls) == (1, 2)


def test_a_forked_child_cannot_use_its_parents_model():
    loader, client = loader_of(counting()), Client(counting())
    loader.engine()
    assert "before this process was forked" in in_forked_child(loader.engine)
    assert "before this process was forked" in in_forked_child(lambda: client.predict(["a"]))
    assert client.predict(["a"]) == ["a"]


def test_a_child_forked_in_the_middle_of_a_load_is_refused_rather_than_left_waiting():
    begun, forked = threading.Event(), threading.Event()

    class Slow(counting()):
        def load(self, model_dir, device):
            begun.set()
            forked.wait()

    loader = loader_of(Slow)
    threading.Thread(target=loader.engine).start()
    begun.wait()
    try:
        assert "before this process was forked" in in_forked_child(loader.engine)
    finally:
        forked.set()


def test_a_child_forked_before_the_load_loads_its_own():
    cls = counting()
    loader = loader_of(cls)
    assert in_forked_child(lambda: loader.engine().handler.loads) == 1
    assert cls.loads == 0


def test_the_handler_gets_its_model_device_and_options_and_keeps_every_other_name(tmp_path):
    class Own(counting()):
        name = settings = engine = timeout = workers = context = "mine"

        def __init__(self):
            self.initialized = "mine"

    handler = Client(Own, tmp_path, options={"a": 1}, device="cpu").handler
    assert not handler.model.training
    assert vars(handler) == {
        "initialized": "mine",
        "model": handler.model,
        "device": "cpu",
        "options": {"a": 1},
    }


def test_later_settings_win(tmp_path, monkeypatch):
    class Sized(Handler):
        max_batch_size = 2

        def predict(self, items):
            return [len(items)] * len(items)

    def size(**given):
        return Client(Sized, **given).predict(range(10))[0]

    config = tmp_path / "model-config.yaml"
    config.write_text("surehand:\n  max_batch_size: 3\n")
    assert (size(), size(config=config)) == (2, 3)
    monkeypatch.setenv("SUREHAND_MAX_BATCH_SIZE", "4")
    assert (size(config=config), size(config=config, max_batch_size=5)) == (4, 5)


def test_the_client_applies_the_item_limit():
    with pytest.raises(RequestError, match="max_items is 2") as refusal:
        Client(counting(), max_items=2).predict([1, 2, 3])
    assert refusal.value.status == 413


async def asynchronous(self, items): ...


def tensors(self, items: list[torch.Tensor]): ...


def unlisted(self, text: str): ...


def undefined(self, items: "list[Missing]"): ...  # noqa: F821


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({}, "has no predict method"),
        ({"predict": asynchronous}, "must be a plain method"),
        ({"predict": lambda self: []}, "must take a list of items"),
        ({"predict": tensors}, "a request cannot carry Tensor"),
        ({"predict": unlisted}, r"annotate it as list\["),
        ({"predict": undefined}, "name 'Missing' is not defined"),
        ({"predict": lambda self, x: x, "max_batch_size": 0}, "max_batch_size must be a whole"),
        ({"predict": lambda self, x: x, "examples": "text"}, "examples must be a list"),
    ],
)
def test_a_malformed_handler_is_refused_at_the_start(body, message):
    with pytest.raises(SetupError, match=message):
        Client(type("Odd", (Handler,), body))


@pytest.mark.parametrize("name", ["initialize", "handle"])
def test_overriding_torchserves_methods_points_to_guarded(name):
    mixin = type("Mixin", (), {name: lambda self: None})
    for bases, body in [((Handler,), {name: lambda self: None}), ((mixin, Handler), {})]:
        with pytest.raises(TypeError, match=r"@surehand\.guarded"):
            type("Classic", bases, body)


@pytest.fixture
def handler_in(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def find(code, class_name=None, name=tmp_path.name):
        path = tmp_path / f"{name}.py"
        prelude = "from surehand import Handler, TextClassifier\ndef predict(self, x): return x\n"
        path.write_text(prelude + textwrap.dedent(code))
        return HandlerFile(path, class_name)().__name__

    return find


@pytest.mark.parametrize(
    "code",
    [
        "class Other: ...\nclass News(Handler): predict = predict\nAlias = News",
        "class Base(Handler): predict = predict\nclass News(Base): ...",
        "class Abstract(Handler): ...\nclass News(TextClassifier): ...",
        "class _Spare(Handler): predict = predict\nclass News(Handler): predict = predict",
    ],
)
def test_the_one_handler_is_found_among_other_classes(handler_in, code):
    assert handler_in(code) == "News"


def test_two_handlers_need_a_name(handler_in):
    code = "class A(Handler): predict = predict\nclass B(Handler): predict = predict"
    with pytest.raises(SetupError, match=r"several handlers: A, B\. .*py:A"):
        handler_in(code)
    assert handler_in(code, "B") == "B"


def test_a_file_named_like_a_loaded_module_does_not_replace_it(handler_in):
    assert handler_in("class News(Handler): predict = predict", name="textwrap") == "News"
    assert sys.modules["textwrap"] is textwrap


def test_a_closed_file_named_handle_does_not_hide_the_entry_point(handler_in, tmp_path):
    handler_in("with open(__file__) as handle: ...\nclass News(Handler): predict = predict")
    assert callable(sys.modules[tmp_path.name].handle)


def test_a_name_that_nearly_is_a_hook_gets_a_warning(caplog):
    Client(type("Near", (counting(),), {"pre_process": str, "max_batchsize": 2, "costs": []}))
    assert "Near.pre_process is not used. Did you mean preprocess?" in caplog.text
    assert "Did you mean max_batch_size?" in caplog.text
    assert "costs" not in caplog.text
