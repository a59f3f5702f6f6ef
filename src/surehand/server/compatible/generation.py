"""OpenAI's chat and plain completions: turning a request into items and parameters."""

from __future__ import annotations

from typing import Any

from surehand.core.errors import InvalidInput, quote
from surehand.core.protocol.messages import DecodedRequest, HttpResponse, check_item_count
from surehand.server.compatible.completion import ChatCompletion, Completion, CompletionEvents
from surehand.server.compatible.messages import read_messages
from surehand.server.compatible.request import TaskRequest
from surehand.server.compatible.route import TaskRoute

_MAX_CHOICES = 128
_IGNORED = (
    *("user", "metadata", "store", "service_tier", "safety_identifier"),
    *("prompt_cache_key", "prompt_cache_retention"),
)
# No ready-made handler has these parameters. Each is listed with the values that change nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "logit_bias": ({},),
    "response_format": ({"type": "text"},),
}
# The route sets these itself, or could not read the answers that they lead to.
_RESERVED = ("max_new_tokens", "do_sample", "return_full_text", "num_return_sequences")


def _decode_chat(request: TaskRequest) -> DecodedRequest[HttpResponse]:
    messages = read_messages(request.require("messages"))
    request.refuse("logprobs", [False])
    request.refuse("top_logprobs", [0])
    request.refuse("modalities", [["text"]])
    _pass_tools(request)
    count = _pass_sampling(request, 1)
    # The pipeline parses tool calls only when it returns the whole chat. If the last message is
    # the assistant's, it continues that one, and only the new text is wanted.
    if request.declares("return_full_text"):
        request.parameters["return_full_text"] = messages[-1]["role"] != "assistant"
    chats = [[dict(each) for each in messages] for _ in range(count)]
    completion = ChatCompletion(request.model.name, request.parameters, count)
    return _decoded(request, chats, "messages", completion)


def _decode_completions(request: TaskRequest) -> DecodedRequest[HttpResponse]:
    prompt = request.require("prompt")
    prompts = prompt if isinstance(prompt, list) else [prompt]
    if not prompts or not all(isinstance(each, str) for each in prompts):
        raise InvalidInput(
            "prompt: expected a text, or a list of one or more texts. Token ids are not supported"
        )
    request.refuse("logprobs")
    request.refuse("echo", [False])
    request.refuse("best_of", [1])
    request.pass_on("suffix", request.take("suffix", str), neutral=[""])
    count = _pass_sampling(request, len(prompts))
    if request.declares("return_full_text"):
        request.parameters["return_full_text"] = False
    items = [each for each in prompts for _ in range(count)]
    label = "prompt[{}]" if prompts is prompt and count == 1 else "prompt"
    completion = Completion(request.model.name, request.parameters, count)
    return _decoded(request, items, label, completion)


def _pass_tools(request: TaskRequest) -> None:
    tools = request.take("tools", list[dict[str, Any]])
    choice, is_parallel = request.take("tool_choice"), request.take("parallel_tool_calls", bool)
    if choice == "none" or (not tools and choice in (None, "auto")):
        return
    for index, tool in enumerate(tools or ()):
        match tool:
            case {"function": {"strict": True}}:
                raise InvalidInput(
                    f'tools[{index}]: "strict" is not supported, as nothing holds the model to '
                    "the schema. Leave it out"
                )
            case {"type": "function", "function": {"name": str()}}:
                continue
        raise InvalidInput(
            f'tools[{index}]: expected {{"type": "function", "function": {{"name": ...}}}}'
        )
    request.pass_on("tools", tools)
    request.pass_on("tool_choice", choice, neutral=["auto"])
    request.pass_on("parallel_tool_calls", is_parallel, neutral=[True])


def _pass_sampling(request: TaskRequest, prompts: int) -> int:
    """Return the number of choices for each prompt."""
    limits = {name: request.take(name, int) for name in ("max_tokens", "max_completion_tokens")}
    if len(set(limits.values()) - {None}) > 1:
        raise InvalidInput('"max_tokens" and "max_completion_tokens" differ. Leave one out')
    for name, limit in limits.items():
        if limit is not None and limit < 1:
            raise InvalidInput(f'"{name}" must be 1 or more')
        if limit and request.declares("max_tokens") and not request.declares("max_new_tokens"):
            raise InvalidInput(
                f'"{name}" goes to the parameter max_new_tokens, but the handler of model '
                f"{quote(request.model.name)} declares max_tokens. In the handler, rename it to "
                "max_new_tokens"
            )
        request.pass_on(name, limit, "max_new_tokens")

    temperature = request.take("temperature", float)
    if temperature is not None and not 0 <= temperature <= 2:
        raise InvalidInput('"temperature" must be from 0 to 2')
    samples = temperature != 0
    if request.declares("do_sample"):
        request.parameters["do_sample"] = samples
    if samples or not request.declares("do_sample"):
        request.pass_on("temperature", temperature, neutral=[1])
    request.pass_on("top_p", request.take("top_p", float), neutral=[1])

    stop, seed = request.take("stop", str | list[str]), request.take("seed", int)
    request.pass_on("stop", ([stop] if isinstance(stop, str) else stop) if stop else None)
    request.pass_on("seed", seed)
    for name, neutral in _NEUTRAL.items():
        request.pass_on(name, request.take(name), neutral=neutral)

    count: int = request.take("n", int, 1)
    if not 1 <= count <= _MAX_CHOICES:
        raise InvalidInput(f'"n" must be from 1 to {_MAX_CHOICES}')
    if count > 1 and samples and seed is not None:
        raise InvalidInput(
            'with a "seed", all "n" choices would be the same. Send one request for each seed'
        )
    check_item_count(prompts * count, request.model.settings)
    return count


def _decoded(
    request: TaskRequest, items: list[Any], label: str, completion: Completion
) -> DecodedRequest[HttpResponse]:
    options = request.take("stream_options", dict[str, bool | None], {})
    events = None
    if request.take("stream", bool):
        events = CompletionEvents(completion, bool(options.get("include_usage")))
    request.ignore(*_IGNORED)
    if request.declares("skip_special_tokens"):  # The request may still say otherwise, below.
        request.parameters["skip_special_tokens"] = True
    for name in sorted(request.model.interface.parameters.difference(_RESERVED)):
        request.pass_on(name, request.take(name))
    return DecodedRequest(
        items, request.parameters, label, completion.response, events=events, wants_usage=True
    )


CHAT = TaskRoute("chat", _decode_chat)
COMPLETIONS = TaskRoute("completions", _decode_completions, item_fields=("prompt",))
