"""Replies that transformers parses, from a real server to the client and back."""

from pathlib import Path

import openai
import pytest
from check.samples import archive

from support.huggingface_models import edit_json, text_model, tokenizer
from support.servers import serve

CALL = '<call>{"name": "weather", "arguments": {"days": 2}}</call>'
CHAT_TEMPLATE = (
    "{{ 'c' if tools }} {% for message in messages %}{{ message.content }} "
    "{% for call in message.tool_calls or [] %}{{ 'a ' * call.function.arguments.days }}"
    "{% endfor %}{% endfor %}?"
)
RESPONSE_TEMPLATE = {
    "defaults": {"role": "assistant"},
    "start_anchor": "?",
    "fields": {
        "tool_calls": {
            "open": "<call>",
            "close": "</call>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
        "thinking": {"open": "<think>", "close": "</think>"},
        "content": {"close": "[SEP]"},
    },
}
PROSE = "<think> so bad </think> who was long"
REQUEST = {"model": "any", "tools": [{"type": "function", "function": {"name": "weather"}}]}


@pytest.fixture(scope="module")
def client():
    """The model calls a tool. It writes `PROSE` after "film", and half a call after "london"."""
    words = tokenizer(framed=False, chat_template=CHAT_TEMPLATE)
    words.response_template = RESPONSE_TEMPLATE
    words.add_tokens([CALL, "<think>", "</think>", "<call>"])
    call = words.convert_tokens_to_ids(CALL)
    folder = Path(text_model("LlamaForCausalLM", words, vocab_size=len(words)))
    prose = words.encode(f"film ? {PROSE} [SEP]")
    bias = [[[call], 100.0], [[call, 3], 300.0]]
    bias += [[prose[at : at + 3], 500.0] for at in range(len(prose) - 2)]
    bias += [[words.encode("london ? <call>"), 500.0]]
    edit_json(folder / "generation_config.json", _from_model_config=False, sequence_bias=bias)
    archive(folder, handler="import surehand\n\nclass Model(surehand.TextGenerator): ...\n")
    with serve(folder) as server:
        yield openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def test_a_tool_call_comes_parsed_and_can_be_sent_back(client):
    chat = [{"role": "user", "content": "who"}]
    with client.chat.completions.stream(messages=chat, **REQUEST) as stream:
        streamed = stream.get_final_completion()
    for reply in (streamed, client.chat.completions.create(messages=chat, **REQUEST)):
        [choice] = reply.choices
        [call] = choice.message.tool_calls
        assert (call.function.name, call.function.arguments) == ("weather", '{"days":2}')
        assert (choice.message.content, choice.finish_reason) == (None, "tool_calls")

    answer = {"role": "tool", "tool_call_id": call.id, "content": "b"}
    after = client.chat.completions.create(messages=[*chat, choice.message, answer], **REQUEST)
    assert after.usage.prompt_tokens == reply.usage.prompt_tokens + len(["a", "a", "b"])


@pytest.mark.parametrize(("stop", "content"), [(None, "who was long"), ("was long", "who")])
def test_a_parsed_reply_streams_as_it_is_written(client, stop, content):
    asked = {"model": "any", "messages": [{"role": "user", "content": "a film"}], "stop": stop}
    whole = client.chat.completions.create(**asked).choices[0].message
    assert (whole.reasoning_content, whole.content) == ("so bad", content)
    chunks = client.chat.completions.create(**asked, stream=True)
    deltas = [chunk.choices[0].delta.to_dict() for chunk in chunks]
    for name, text in [("reasoning_content", "so bad"), ("content", content)]:
        pieces = [each[name] for each in deltas if each.get(name)]
        assert ("".join(pieces), len(pieces)) == (text, len(text.split()))


def test_a_plain_completion_streams_and_has_no_special_tokens(client):
    asked = {"model": "any", "prompt": "a film ?"}
    assert client.completions.create(**asked).choices[0].text == PROSE
    pieces = [chunk.choices[0].text for chunk in client.completions.create(**asked, stream=True)]
    assert "".join(pieces) == PROSE
    assert len(pieces) > 4


def test_a_tool_call_that_is_cut_short_is_content(client):
    asked = {"messages": [{"role": "user", "content": "in london"}], "max_tokens": 1, **REQUEST}
    [whole] = client.chat.completions.create(**asked).choices
    assert (whole.message.content, whole.finish_reason) == ("<call>", "length")
    chunks = [each.choices[0] for each in client.chat.completions.create(**asked, stream=True)]
    assert "".join(each.delta.content or "" for each in chunks) == "<call>"
    assert chunks[-1].finish_reason == "length"
