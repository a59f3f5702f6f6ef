"""What limits a generator in int8 on this CPU: reading weights, multiplying, or torch's overhead.

It runs in one process with no server, and needs the ctranslate2 extra.
"""

from __future__ import annotations

import argparse
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from huggingface_hub import snapshot_download

from benchmarks.generation.models import MODELS, NEW_TOKENS, split_prompts
from surehand import TextGenerator, TextToText
from surehand.core.acceleration.decoder_kernels import int8_kernel
from surehand.models.huggingface.generator_speed import converted_from
from surehand.testing import Client

CALLERS = 16


def best_seconds(run: Callable[[], object], repeats: int) -> float:
    def seconds() -> float:
        started = time.perf_counter()
        run()
        return time.perf_counter() - started

    return min(seconds() for _ in range(repeats))


def machine_limits() -> tuple[float, float]:
    """Return the bytes that it reads in a second, and the int8 weights that it multiplies by."""
    memory = torch.ones(2**27)  # This is far larger than any cache.
    kernel, rows = int8_kernel(torch.randn(3072, 1024)), torch.randn(256, 1024)
    products = len(rows) * 3072 * 1024 / best_seconds(lambda: kernel(rows), 30)
    return memory.nbytes / best_seconds(memory.sum, 5), products


def weights_per_step(network: Any) -> int:
    """Cross-attention's keys and values are computed once, with the prompt."""
    layers = [*network.get_decoder().named_modules(), ("", network.get_output_embeddings())]
    return sum(
        layer.weight.numel()
        for name, layer in layers
        if isinstance(layer, torch.nn.Linear)
        and not name.endswith(("EncDecAttention.k", "EncDecAttention.v"))
    )


def through_engine(client: Client[Any], groups: list[list[str]]) -> float:
    """Return tokens a second. The handler's `postprocess` must return a count of new tokens."""
    started = time.perf_counter()
    tokens = sum(sum(client.predict(group)) for group in groups)
    return tokens / (time.perf_counter() - started)


def in_fixed_batches(client: Client[Any], prompts: list[str], is_decoder: bool) -> float:
    """Return the tokens a second of CTranslate2's own batches, each of which runs to its end."""
    converted = converted_from(client.handler.model)
    ids = [client.handler.preprocess(prompt).tokens["input_ids"] for prompt in prompts]
    rows = [[converted.vocabulary[token] for token in each] for each in ids]
    made: list[Any] = []
    options = {"beam_size": 1, "callback": made.append}
    started = time.perf_counter()
    for first in range(0, len(rows), CALLERS):
        batch = rows[first : first + CALLERS]
        if is_decoder:
            options |= {"max_length": NEW_TOKENS, "include_prompt_in_result": False}
            converted.model.generate_batch(batch, **options)
        else:
            converted.model.translate_batch(batch, max_decoding_length=NEW_TOKENS, **options)
    return len(made) / (time.perf_counter() - started)


def shares_of_time(client: Client[Any], prompts: list[str]) -> str:
    with torch.profiler.profile() as profile:
        seconds = best_seconds(lambda: client.predict(prompts, max_new_tokens=12), 1)
    shares: Counter[str] = Counter()
    for event in profile.key_averages():
        kind = "attention" if "attention" in event.key else "other operators"
        kind = "int8 products" if event.key.startswith("quantized::") else kind
        shares[kind] += event.self_cpu_time_total / 1e6 / seconds
    shares["Python"] = 1 - shares.total()
    return ", ".join(f"{kind} {share:.0%}" for kind, share in shares.most_common())


def report(name: str, bandwidth: float, products: float) -> None:
    model = MODELS[name]
    folder = snapshot_download(model.id, allow_patterns=["*.json", "model.safetensors"])
    prompts, _ = split_prompts(model, 3 * CALLERS, 0)

    class Counting(TextGenerator if model.is_decoder else TextToText):
        examples = ()

        def postprocess(self, result: Any) -> int:
            start = len(result.prompt.tokens["input_ids"]) if model.is_decoder else 1
            return len(result.sequences[0]) - start

    def load(runtime: str) -> Client[Any]:
        options = {"max_new_tokens_limit": NEW_TOKENS}
        settings = {"runtime": runtime, "precision": "int8", "max_batch_size": CALLERS}
        return Client(Counting, folder, device="cpu", options=options, **settings)

    eager, converted = load("eager"), load("ctranslate2")
    weights, alone = weights_per_step(eager.handler.model), [[each] for each in prompts[:5]]
    together = min(CALLERS * bandwidth, products) / weights
    lines = {
        "One caller, limit from reading the weights": bandwidth / weights,
        "One caller, CTranslate2": through_engine(converted, alone),
        "One caller, torch": through_engine(eager, alone),
        f"{CALLERS} callers, limit if prompts were free": together,
        f"{CALLERS} callers, torch in steps": through_engine(eager, [prompts]),
        f"{CALLERS} callers, CTranslate2 in fixed batches": in_fixed_batches(
            converted, prompts, model.is_decoder
        ),
    }
    print(f"\n{model.id}: a step reads {weights / 1e6:.0f} MB. Tokens a second:")
    for title, speed in lines.items():
        print(f"  {title:<46}{speed:7.0f}")
    for count in (1, CALLERS):
        print(f"  torch's time with {count}: {shares_of_time(eager, prompts[:count])}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    names = parser.parse_args().models
    bandwidth, products = machine_limits()
    print(
        f"{torch.get_num_threads()} threads read {bandwidth / 1e9:.1f} GB a second, "
        f"or make {products / 1e9:.0f} billion int8 products."
    )
    for name in names:
        report(name, bandwidth, products)


if __name__ == "__main__":
    main()
