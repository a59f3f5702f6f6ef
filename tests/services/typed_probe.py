"""The probe, with a type for its items and with async hooks."""

from __future__ import annotations

import asyncio
from collections import Counter

from probe import Probe

from surehand import Request, call


class TypedProbe(Probe):
    async def load(self, model_dir, device):
        self.loop = asyncio.get_running_loop()
        self.arrived = Counter()
        self.changed = asyncio.Condition()
        self.cancelled = 0
        return super().load(model_dir, device)

    async def preprocess(self, item: str | int | float | bytes, request: Request):
        if item == "cancelled":
            return self.cancelled
        if isinstance(item, str) and item.startswith("call:"):
            return (await call(item[5:], ["user"]))[0]
        if item == "wait for ever":
            try:
                await asyncio.Event().wait()
            finally:
                self.cancelled += 1
        await self.meet(item, "preprocess", request)
        return super().preprocess(item, request)

    async def postprocess(self, answer, request: Request):
        await self.meet(answer, "postprocess", request)
        return answer

    async def meet(self, item, hook, request):
        """No call for the item "meet:N" returns until N of them are in the hook together."""
        assert asyncio.get_running_loop() is self.loop
        if isinstance(item, str) and item.startswith("meet:"):
            async with self.changed:
                self.arrived[hook, request.id] += 1
                self.changed.notify_all()
                await self.changed.wait_for(lambda: self.arrived[hook, request.id] >= int(item[5:]))
