"""A model that does nothing, behind a lookup that takes 100 ms for each item."""

import asyncio
import time

from surehand import Handler

SECONDS = 0.1


class _NoOp(Handler):
    def predict(self, texts):
        return texts


class Blocking(_NoOp):
    def preprocess(self, text: str):
        time.sleep(SECONDS)
        return text


class Awaited(_NoOp):
    async def preprocess(self, text: str):
        return await asyncio.sleep(SECONDS, text)


class OnThreads(_NoOp):
    async def preprocess(self, text: str):
        await asyncio.to_thread(time.sleep, SECONDS)
        return text
