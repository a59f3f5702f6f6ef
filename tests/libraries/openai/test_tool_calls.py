"""Tool calls that transformers parses, from a real server to the client and back."""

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
        "content": {"close": "[SEP]"},
    },
}
REQUEST = {"model": "any", "tools": [{"type": "function", "function": {"name": "weather"}}]}


@pytest.fixture(scope="module")
def client():
    """The model's one new token is a whole tool call."""
    words = tokenizer(framed=False, chat_template=CHAT_TEMPLATE)
    words.response_template = RESPONSE_TEMPLATE
    words.add_tokens([CALL])
    call = len(words) - 1
    folder = Path(text_model("LlamaForCausalLM", words, vocab_size=len(words)))
    bias = [[[call], 100.0], [[call, 3], 300.0]]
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
