"""A handler and helpers for tests that run the engine with no server."""

from surehand import Handler
from surehand.core.engine.async_engine import AsyncEngine
from surehand.core.engine.engine import Engine
from surehand.core.engine.scheduler import Job
from surehand.core.schema.signature import Signature
from surehand.core.settings import Settings


class Recorder(Handler):
    """Doubles numbers, which are their own cost, and keeps each chunk that it was given."""

    def __init__(self):
        self.chunks = []

    def cost(self, item):
        return abs(item)

    def predict(self, items, offset: int = 0):
        self.chunks.append(list(items))
        self.check(items)
        return [item * 2 + offset for item in items]

    def check(self, items):
        if any(item < 0 for item in items):
            raise ValueError("negative")


def engine_for(cls, **settings):
    signature = Signature(cls)
    kind = AsyncEngine if signature.async_hooks else Engine
    return kind(cls(), signature, Settings(**settings))


def run(engine, *requests):
    """Run lists of items as concurrent requests. Gives each one's answers, or its error."""
    jobs = [each if isinstance(each, Job) else Job(each) for each in requests]
    engine.run(jobs)
    return [job.error or job.answers for job in jobs]
