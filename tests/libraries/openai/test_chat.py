"""OpenAI's and LangChain's clients on chat, completions and the model list."""

import re
from functools import partial

import openai
import pytest
import transformers
from langchain_openai import ChatOpenAI, OpenAI

from support.servers import REPO

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # Plain completions are.

HI = [{"role": "user", "content": "who was the film"}]
GREEDY = {"model": "chat", "temperature": 0, "max_tokens": 12}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]


@pytest.fixture(scope="module")
def expected(folders):
    """Return what transformers alone generates, and the counts of old and new tokens."""
    words = transformers.AutoTokenizer.from_pretrained(folders["chat"])
    model = transformers.AutoModelForCausalLM.from_pretrained(folders["chat"])

    def generate(prompt, tools=None, limit=12):
        if not isinstance(prompt, str):
            prompt = words.apply_chat_template(
                prompt, tools=tools, add_generation_prompt=True, tokenize=False
            )
        ids = words(prompt, return_tensors="pt").input_ids
        new = model.generate(ids, max_new_tokens=limit, do_sample=False)[0, ids.shape[1] :]
        return words.decode(new, skip_special_tokens=True), ids.shape[1], len(new)

    return generate


@pytest.mark.parametrize(("limit", "reason"), [(3, "length"), (12, "stop")])
def test_a_chat_gets_the_reply_of_generate_with_true_counts(client, expected, limit, reason):
    text, *counts = expected(HI, limit=limit)
    create = partial(client.chat.completions.create, messages=HI, **GREEDY | {"max_tokens": limit})
    reply = create()
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (text, reason)
    assert [reply.usage.prompt_tokens, reply.usage.completion_tokens] == counts
    type(reply).model_validate(reply.to_dict())

    *chunks, last = create(stream=True, stream_options={"include_usage": True})
    assert len(chunks) > 2
    assert "".join(each.choices[0].delta.content or "" for each in chunks) == text
    assert (chunks[-1].choices[0].finish_reason, last.usage) == (reason, reply.usage)
    for chunk in (*chunks, last):
        type(chunk).model_validate(chunk.to_dict())


def test_the_text_ends_before_a_stop_string(client, expected):
    text = expected(HI)[0]
    stop = text[len(text) // 2 :][:3]
    with client.chat.completions.stream(messages=HI, stop=stop, **GREEDY) as stream:
        streamed = stream.get_final_completion()
    for reply in (streamed, client.chat.completions.create(messages=HI, stop=[stop], **GREEDY)):
        [choice] = reply.choices
        assert (choice.message.content, choice.finish_reason) == (text[: text.index(stop)], "stop")


def test_it_samples_by_default_and_a_seed_repeats(client):
    def texts(**fields):
        reply = client.chat.completions.create(model="x", messages=HI, max_tokens=12, **fields)
        return [each.message.content for each in reply.choices]

    assert len(set(texts(n=4))) > 1
    assert texts(seed=1) == texts(seed=1) != texts(seed=2)


def test_tools_and_their_answers_reach_the_chat_template(client, expected):
    call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    chat = [
        *HI,
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "good"},
    ]
    reply = client.chat.completions.create(messages=chat, tools=TOOLS, **GREEDY)
    text, prompt_tokens, _ = expected(chat, TOOLS)
    assert (reply.choices[0].message.content, reply.usage.prompt_tokens) == (text, prompt_tokens)


def test_each_prompt_gets_only_its_new_text(client, expected):
    prompts = ["the film", "who was the film"]
    texts = [expected(each)[0] for each in prompts]
    assert [
        each.text for each in client.completions.create(prompt=prompts, **GREEDY).choices
    ] == texts
    streamed = ["", ""]
    for chunk in client.completions.create(prompt=prompts, stream=True, **GREEDY):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == texts


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"logprobs": True}, '"logprobs" is not supported'),
        ({"model": "embedder"}, "does not do chat"),
        ({"max_tokens": 10**6}, "max_new_tokens"),
        ({"messages": HI * 100}, "tokens"),
    ],
)
def test_a_refusal_raises_the_clients_own_error(client, fields, said, stream):
    with pytest.raises(openai.BadRequestError, match=said) as raised:
        client.chat.completions.create(**{"messages": HI, **GREEDY, **fields}, stream=stream)
    assert (raised.value.type, raised.value.code) == ("invalid_request_error", "invalid_input")


def test_the_models_are_listed(client, server, folders):
    assert sorted(each.id for each in client.models.list()) == sorted(folders)
    prefixed = client.with_options(base_url=f"{server.url}/openai/v1")
    assert prefixed.models.retrieve("chat") in list(client.models.list())


def test_langchain_chats_streams_and_completes(server, expected):
    settings = {"base_url": f"{server.url}/v1", "api_key": server.key, **GREEDY}
    chat, (text, prompt_tokens, _) = ChatOpenAI(**settings), expected(HI)
    reply = chat.invoke(HI)
    assert (reply.content, reply.usage_metadata["input_tokens"]) == (text, prompt_tokens)
    assert "".join(each.content for each in chat.stream(HI)) == text
    assert chat.bind_tools(TOOLS).invoke(HI).content == expected(HI, TOOLS)[0]
    assert OpenAI(**settings).invoke("the film") == expected("the film")[0]


def test_the_guides_first_example_runs(server, capsys):
    guide = (REPO / "docs/guides/openai.md").read_text()
    code = re.search(r"(?ms)^```py\n(.*?)^```", guide)[1]
    assert "http://localhost:8080" in code
    names = {}
    exec(code.replace("http://localhost:8080", server.url).replace("unused", server.key), names)
    assert capsys.readouterr().out.startswith(names["reply"].choices[0].message.content + "\n")
    assert names["chunk"].choices[0].finish_reason in ("stop", "length")
