import asyncio
import pickle
import time

import kserve
import pytest
from ts.context import Context
from ts.torch_handler.base_handler import BaseHandler

from support.forks import in_forked_child
from support.servers import at_once
from surehand import guarded

CONTEXT = Context("model", ".", {}, 1, None, "")


class Overlaps:
    """Counts the callers that are inside at once."""

    now = most = 0

    def visit(self):
        self.now += 1
        self.most = max(self.most, self.now)
        time.sleep(0.005)
        self.now -= 1


def classic(failures=0):
    @guarded
    class Classic(BaseHandler):
        loads = 0
        overlaps = Overlaps()

        def initialize(self, context):
            type(self).loads += 1
            time.sleep(0.02)
            if self.loads <= failures:
                raise OSError("not mounted yet")
            self.model = object()

        def handle(self, data, context):
            self.initialize(context)
            self.overlaps.visit()
            return data

    return Classic


def test_a_handler_loads_once_for_every_thread_and_instance():
    cls = classic()
    handlers = [cls() for _ in range(8)]
    at_once(lambda handler: handler.initialize(CONTEXT), handlers * 2)
    assert cls.loads == 1
    assert len({id(handler.model) for handler in handlers}) == 1
    assert handlers[0].model is not None


def test_a_handler_is_entered_by_one_thread_at_a_time():
    handler = classic()()
    assert at_once(lambda n: handler.handle([n], CONTEXT), range(16)) == [[n] for n in range(16)]
    assert handler.overlaps.most == 1


def test_a_failed_load_can_be_tried_again():
    handler = classic(failures=1)()
    with pytest.raises(OSError, match="not mounted"):
        handler.initialize(CONTEXT)
    handler.initialize(CONTEXT)
    handler.initialize(CONTEXT)
    assert handler.loads == 2


def test_a_guarded_subclass_of_a_guarded_class_reaches_super():
    @guarded
    class Derived(classic()):
        def initialize(self, context):
            super().initialize(context)

        def handle(self, data, context):
            return super().handle([*data, "derived"], context)

    assert Derived().handle([], CONTEXT) == ["derived"]
    assert Derived.loads == 1


def test_a_forked_child_is_refused_its_parents_model():
    handler = classic()()
    handler.initialize(CONTEXT)
    assert "before this process was forked" in in_forked_child(lambda: handler.handle([], CONTEXT))


@guarded
class Threaded(kserve.Model):
    def __init__(self, name, failures=0):
        super().__init__(name)
        self.loads, self.failures, self.overlaps = 0, failures, Overlaps()

    def load(self):
        self.loads += 1
        self.ready = self.loads > self.failures
        return self.ready

    async def predict(self, payload, headers=None):
        await asyncio.to_thread(self.overlaps.visit)
        return {"predictions": payload["instances"]}


def test_each_kserve_model_loads_once_even_after_pickling():
    first, second = Threaded("a", failures=1), Threaded("b")
    assert [first.load(), first.load(), first.load(), second.load()] == [False, True, True, True]
    copy = pickle.loads(pickle.dumps(first))
    assert copy.load() is True
    assert (first.loads, copy.loads, second.loads) == (2, 2, 1)


def test_a_kserve_model_is_entered_once_at_a_time_though_callers_give_up():
    model = Threaded("a")

    async def crowd(_):
        calls = [asyncio.ensure_future(model({"instances": [n]})) for n in range(8)]
        await asyncio.sleep(0.002)
        calls[0].cancel()
        return [body["predictions"] for body, _ in await asyncio.gather(*calls[1:])]

    answers = at_once(lambda n: asyncio.run(crowd(n)), range(2))
    assert answers == [[[n] for n in range(1, 8)]] * 2
    assert model.overlaps.most == 1


def test_anything_else_is_refused():
    with pytest.raises(TypeError, match="initialize and handle"):
        guarded(Overlaps)


@pytest.mark.timeout(20)
def test_a_plain_method_on_the_loop_does_not_wait_for_a_coroutine_on_that_loop():
    @guarded
    class Mixed(Threaded):
        def explain(self, payload, headers=None):
            return "because"

    async def both(model):
        predicting = asyncio.ensure_future(model.predict({"instances": [1]}))
        while not model.overlaps.most:
            await asyncio.sleep(0)
        return model.explain({}), await predicting

    assert asyncio.run(both(Mixed("a"))) == ("because", {"predictions": [1]})
