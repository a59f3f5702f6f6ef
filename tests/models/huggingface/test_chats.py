from functools import cache

import pytest

from support.huggingface_models import pipeline, refusal, text_model, tokenizer
from surehand import TextGenerator
from surehand.testing import Client

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    "{% for m in messages %}{{ m.name }} {{ m.tool_call_id }}: CONTENT "
    "{% for call in m.tool_calls or [] %}{{ call.function.name }} {% endfor %}{% endfor %}why"
)
TEXT = "{{ m.content or '' }}"
PARTS = "{% for part in m.content %}{{ part.text }}.{% endfor %}"
TOOL = {"type": "function", "function": {"name": "london", "arguments": {}}}
CALL = {"role": "assistant", "content": None, "tool_calls": [TOOL]}
ASKED = {"role": "user", "content": "who sang?", "name": "ada"}
CHAT = [ASKED, CALL, {"role": "tool", "content": "good", "tool_call_id": "film"}]
IN_PARTS = [{"role": "user", "content": [{"type": "text", "text": each} for each in ("a", "film")]}]


@cache
def served(content=TEXT, template=TEMPLATE):
    words = tokenizer(framed=False, chat_template=template.replace("CONTENT", content))
    folder = text_model("GPT2LMHeadModel", words)

    def alone(chat, **keywords):
        generate = pipeline("text-generation", folder)
        return generate(chat, do_sample=False, max_new_tokens=8, **keywords)

    return Client(TextGenerator, folder, options={"max_new_tokens_limit": 8}), alone


def test_every_field_of_a_message_reaches_the_template():
    client, alone = served()
    chats = [CHAT, [ASKED], [{**ASKED, "id": 7}]]
    assert client.predict(chats) == [alone(chat) for chat in chats]
    bare = [{"role": each["role"], "content": each["content"] or ""} for each in CHAT]
    first, second = client.predict([CHAT, bare], return_full_text=False)
    assert first != second


def test_a_tool_call_needs_no_content():
    client, _ = served()
    chats = [CHAT, [ASKED, {"role": "assistant", "tool_calls": [TOOL]}, CHAT[-1]]]
    first, second = client.predict(chats, return_full_text=False)
    assert first == second


def test_tools_reach_the_template():
    client, alone = served()
    expected = alone("london ada : who sang? why", return_full_text=False)
    assert client.predict([[ASKED]], tools=[TOOL], return_full_text=False) == [expected]
    assert "need a chat" in refusal(client, "who sang?", tools=[TOOL])
    assert "no place for tools" in refusal(served(TEXT, "a film")[0], [ASKED], tools=[TOOL])


def test_a_template_that_reads_parts_gets_them():
    client, alone = served(PARTS)
    assert client.predict([IN_PARTS]) == [alone(IN_PARTS)]


@pytest.mark.parametrize(
    "content", [TEXT, "{{ m.content + '.' }}", "{{ m.content if m.content is string }}"]
)
def test_a_template_that_reads_text_gets_the_parts_joined(content):
    client, alone = served(content)
    assert client.predict([IN_PARTS]) == [alone([{"role": "user", "content": "a\nfilm"}])]


@pytest.mark.parametrize(
    ("chat", "message"),
    [
        ([{"role": "user"}], 'needs "content"'),
        ([{"role": "user", "contnet": "a"}], 'Did you mean "content"'),
        ([{**ASKED, "toolCalls": [TOOL]}], 'Did you mean "tool_calls"'),
        ([{"role": "user", "content": [{"type": "text"}]}], 'needs a "text"'),
        ([{"role": "user", "content": [{"type": "image_url"}]}], 'one of "text"'),
        ([{**ASKED, "name": "\ud800"}], "surrogate"),
        ([{**ASKED, "name": " " * 100_000}], "more than 47 tokens"),
        ([{**ASKED, "tool_calls": 7}], "refuses this chat"),
        ([ASKED, CALL], "ends with a tool call"),
    ],
)
def test_bad_chats_are_refused(chat, message):
    assert message in refusal(served()[0], chat)
