"""Compare surehand's step loop with transformers' continuous-batching manager, with no server.

    python benchmarks/generation_loops.py [MODEL] [--callers 16] [--requests 48]

Both run the same float32 network on the same requests, and each caller sends its next request when
its last one ends. The manager needs transformers 5, and takes only decoder-only models.
"""

import argparse
import random
import time

import torch
import transformers
from huggingface_hub import snapshot_download

from surehand import TextGenerator, TextToText
from surehand.core.engine.stepper import stepper_of
from surehand.core.pieces import Done
from surehand.testing import Client

STORY = (
    "The old lighthouse keeper climbed the stairs every evening, lit the lamp, wrote the weather "
    "in his book, and watched the fishing boats come home through the fog, until one night a ship "
    "that nobody knew dropped its anchor in the bay and sent a small boat to the shore"
)


def make_requests(handler, count):
    """Return prompts of 10 to 45 words, each with an answer length of 16 to 64 tokens."""
    chance = random.Random(0)
    return [
        (
            handler.preprocess(" ".join(chance.sample(STORY.split(), chance.randint(10, 45)))),
            chance.randint(16, 64),
        )
        for _ in range(count)
    ]


def run_steps(stepper, requests, callers):
    waiting, running, tokens = requests[::-1], [], 0
    while waiting or running:
        while waiting and len(running) < callers:
            prompt, length = waiting.pop()
            running.append(stepper.start(prompt, {"max_new_tokens": length}))
        states, running = running, []
        for state, result in zip(states, stepper.step(states)):
            if isinstance(result, Exception):
                raise result
            if isinstance(result, Done):
                tokens += result.usage.completion_tokens
                stepper.release(state)
            else:
                running.append(state)
    return tokens


def run_manager(manager, requests, callers):
    waiting, running, tokens = requests[::-1], 0, 0
    while waiting or running:
        while waiting and running < callers:
            prompt, length = waiting.pop()
            manager.add_request(prompt.tokens["input_ids"], max_new_tokens=length)
            running += 1
        result = manager.get_result(timeout=600)
        if result is None or result.error:
            raise RuntimeError(f"the manager failed: {result and result.error}")
        tokens, running = tokens + len(result.generated_tokens), running - 1
    return tokens


def report(name, run, loop, requests, callers):
    run(loop, requests[:2], callers)
    wall, processor = time.perf_counter(), time.process_time()
    tokens = run(loop, requests, callers)
    wall, processor = time.perf_counter() - wall, time.process_time() - processor
    print(f"{name}: {tokens / wall:.1f} tokens a second, {tokens / processor:.1f} a CPU second")


def load(model):
    folder = snapshot_download(model, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    has_encoder = transformers.AutoConfig.from_pretrained(folder).is_encoder_decoder
    cls = TextToText if has_encoder else TextGenerator
    handler = Client(cls, folder, runtime="eager", precision="float32").handler
    handler.model.generation_config.eos_token_id = None  # Every answer has its full length.
    return handler


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--callers", type=int, default=16)
    parser.add_argument("--requests", type=int, default=48)
    options = parser.parse_args()
    handler = load(options.model)
    work = make_requests(handler, options.requests), options.callers
    print(f"{options.callers} callers, {torch.get_num_threads()} threads")
    report("surehand's steps", run_steps, stepper_of(handler), *work)
    if handler.model.config.is_encoder_decoder:
        return
    with handler.model.continuous_batching_context_manager(
        transformers.GenerationConfig(do_sample=False, eos_token_id=-1),
        continuous_batching_config=transformers.ContinuousBatchingConfig(
            page_size=32, num_blocks=8 * options.callers, max_batch_tokens=256
        ),
    ) as manager:
        report("transformers' manager", run_manager, manager, *work)


if __name__ == "__main__":
    main()
