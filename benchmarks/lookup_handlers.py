"""A model that does nothing, behind a lookup that takes 100 ms for each item."""

import asyncio
import time

from surehand import Handler

SECONDS = 0.1


class Blocking(Handler):
    def preprocess(self, text: str):
        time.sleep(SECONDS)
        return text

    def predict(self, texts):
        return texts


class Awaited(Blocking):
    async def preprocess(self, text: str):
        return await asyncio.sleep(SECONDS, text)


class OnThreads(Blocking):
    async def preprocess(self, text: str):
        return await asyncio.to_thread(super().preprocess, text)
