"""The built-in server's resident memory over many generations of a tiny random model."""

from __future__ import annotations

import argparse
import asyncio
import random
import signal
import sys
from contextlib import aclosing, suppress

from benchmarks.compare.servers import ProcessTree
from benchmarks.generation.callers import CALLERS, Caller, Predictions, calling
from benchmarks.measuring import read_texts
from support.huggingface_models import text_model
from support.servers import serve
from support.stepping import ONNX_SIZES

ARCHITECTURES = {"decoder": "LlamaForCausalLM", "encoder-decoder": "T5ForConditionalGeneration"}
MAX_GROWTH = 1.02
_PARTS = 10


async def generate(caller: Caller, prompt: str, chance: random.Random) -> None:
    """Of ten callers, four wait for the answer, four read a stream, and two leave early."""
    limit, kind = chance.randint(1, 12), chance.randrange(10)
    if kind < 4:
        await caller.answer(prompt, limit)
    elif kind == 4:
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(caller.answer(prompt, 24), chance.uniform(0.005, 0.03))
    else:
        async with aclosing(caller.pieces(prompt, 24 if kind == 5 else limit)) as pieces:
            async for _ in pieces:
                if kind == 5:
                    break


async def sample(route: Predictions, tree: ProcessTree, generations: int) -> list[float]:
    """Return the megabytes after each tenth of the generations."""
    texts, chance, samples = read_texts(None), random.Random(0), []

    async def call() -> None:
        for _ in part:
            await generate(caller, chance.choice(texts)[: chance.randint(4, 30)], chance)

    async with calling(route) as caller:
        for _ in range(_PARTS):
            part = iter(range(generations // _PARTS))
            await asyncio.gather(*(call() for _ in range(CALLERS)))
            samples.append(tree.resident_mb())
    return samples


def growth(samples: list[float]) -> float:
    """The first two tenths are left out, because allocators take that long to settle."""
    return samples[-1] / samples[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--generations", type=int, default=10_000)
    parser.add_argument("--models", nargs="+", choices=ARCHITECTURES, default=list(ARCHITECTURES))
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the server is ended.
    flags = [word for each in options.set for word in ("--set", each)]
    print(f"| Tiny model | MB after each tenth of {options.generations:,} generations ", end="")
    print("| Last over second | Flat |\n|---|---|---|---|")
    worst = 0.0
    for name in options.models:
        folder = text_model(ARCHITECTURES[name], **ONNX_SIZES[ARCHITECTURES[name]])
        with serve(folder, "--name", "model", *flags) as server:
            tree = ProcessTree(server.process.pid)
            samples = asyncio.run(sample(Predictions(server.url), tree, options.generations))
        ratio, figures = growth(samples), ", ".join(f"{each:.0f}" for each in samples)
        verdict = "Yes" if ratio <= MAX_GROWTH else "No"
        print(f"| {name} | {figures} | {ratio:.3f} | {verdict} |", flush=True)
        worst = max(worst, ratio)
    sys.exit(worst > MAX_GROWTH)


if __name__ == "__main__":
    main()
