"""The engine's own time for each item, beside a bare loop over the same do-nothing model."""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Callable

from measuring import cpu_name

from surehand import Handler
from surehand.core.engine.engine import Engine
from surehand.core.engine.scheduler import Job
from surehand.core.schema.signature import Signature
from surehand.core.settings import Settings

SIZES = (10_000, 100_000)
ROUNDS = 7
SETTINGS = Settings(max_batch_size=32, max_batch_cost=2048)


class Idle(Handler):
    def preprocess(self, text: str) -> str:
        return text

    def cost(self, text: str) -> int:
        return len(text)

    def predict(self, texts: list[str]) -> list[dict[str, object]]:
        return [{"label": text, "score": 0.5} for text in texts]

    def postprocess(self, answer: dict[str, object]) -> dict[str, object]:
        return answer


def bare_loop(texts: list[str]) -> list[object]:
    model, size = Idle(), SETTINGS.max_batch_size
    chunks = (
        [model.preprocess(text) for text in texts[at : at + size]]
        for at in range(0, len(texts), size)
    )
    return [model.postprocess(answer) for chunk in chunks for answer in model.predict(chunk)]


def through_engine(requests: list[list[str]]) -> list[object]:
    jobs = [Job(items) for items in requests]
    Engine(Idle(), Signature(Idle), SETTINGS).run(jobs)
    return [answer for job in jobs for answer in job.result()]


WAYS: dict[str, Callable[[list[str]], list[object]]] = {
    "bare loop": bare_loop,
    "engine, one request": lambda texts: through_engine([texts]),
    "engine, a request for each item": lambda texts: through_engine([[text] for text in texts]),
}


def microseconds_an_item(size: int) -> dict[str, float]:
    lengths = random.Random(0).choices(range(10, 250), k=size)
    texts = [str(index).ljust(length) for index, length in enumerate(lengths)]
    expected = bare_loop(texts)
    seconds: dict[str, list[float]] = {name: [] for name in WAYS}
    for _ in range(ROUNDS):
        for name, way in WAYS.items():
            started = time.perf_counter()
            answers = way(texts)
            seconds[name].append(time.perf_counter() - started)
            assert answers == expected
    return {name: statistics.median(each) / size * 1e6 for name, each in seconds.items()}


def main() -> None:
    small, large = map(microseconds_an_item, SIZES)
    print(f"{cpu_name()}; median of {ROUNDS} rounds, in microseconds an item\n")
    print(f"| | {SIZES[0]:,} items | {SIZES[1]:,} items | Growth |\n|---|---|---|---|")
    for name in WAYS:
        print(
            f"| {name} | {small[name]:.2f} | {large[name]:.2f} | {large[name] / small[name]:.2f}x |"
        )


if __name__ == "__main__":
    main()
