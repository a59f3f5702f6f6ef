"""OpenAI's completions, translated without a server. test_task_routes.py sends real requests."""

import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from surehand.core.errors import InvalidInput, ModelFailed, TooLarge
from surehand.core.pieces import CountedAnswer, Usage
from surehand.core.protocol.v2 import ModelMetadata
from surehand.core.schema.signature import Interface
from surehand.core.settings import Settings
from surehand.server.compatible.generation import CHAT, COMPLETIONS
from surehand.server.compatible.request import TaskRequest

READY_MADE = (
    *("max_new_tokens", "do_sample", "temperature", "top_p", "top_k", "stop", "seed", "tools"),
    *("return_full_text", "num_return_sequences"),
)
HI = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": "weather"}}]
CALL = {"id": "a1", "type": "function", "function": {"name": "weather", "arguments": '{"at":"Ås"}'}}
PARSED_CALL = {**CALL, "function": {"name": "weather", "arguments": {"at": "Ås"}}}


def decode(route, declared=READY_MADE, **fields):
    model = ModelMetadata("m", Settings(max_items=200), Interface(frozenset(declared)))
    request = TaskRequest("id", fields, model)
    decoded = route.decode(request)
    request.finish()
    return decoded


def chat(declared=READY_MADE, messages=HI, **fields):
    return decode(CHAT, declared, messages=messages, **fields)


def reply(decoded, *answers, usage=None):
    return json.loads(decoded.reply([CountedAnswer(each, usage) for each in answers]).body)


def chunks(stream):
    *events, done, rest = stream.decode().split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [json.loads(each.removeprefix("data: ")) for each in events]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, {}),
        ({"temperature": 0}, {"do_sample": False}),
        ({"temperature": 0.5, "top_p": 0.9}, {"temperature": 0.5, "top_p": 0.9}),
        ({"max_tokens": 5, "seed": 0}, {"max_new_tokens": 5, "seed": 0}),
        ({"max_completion_tokens": 5, "max_tokens": None}, {"max_new_tokens": 5}),
        ({"stop": "\n"}, {"stop": ["\n"]}),
        ({"stop": []}, {}),
        ({"top_k": 3}, {"top_k": 3}),
        ({"tools": TOOLS, "tool_choice": "auto"}, {"tools": TOOLS}),
        ({"tools": TOOLS, "tool_choice": "none"}, {}),
    ],
)
def test_fields_become_the_ready_made_parameters(fields, expected):
    assert chat(**fields).parameters == {"do_sample": True, "return_full_text": True, **expected}


def test_a_handler_without_parameters_accepts_every_neutral_value():
    neutral = {
        "temperature": 1,
        "top_p": 1.0,
        "n": 1,
        "stop": None,
        "stream": False,
        "user": "me",
        "frequency_penalty": 0,
        "presence_penalty": 0.0,
        "logit_bias": {},
        "logprobs": False,
        "response_format": {"type": "text"},
        "tools": [],
        "parallel_tool_calls": False,
    }
    assert chat((), **neutral).parameters == {}


def test_a_handler_gets_any_field_that_it_declares():
    fields = {"temperature": 0, "response_format": {"type": "json_object"}, "tone": "dry"}
    assert chat(fields, **fields).parameters == fields


@pytest.mark.parametrize(
    ("declared", "fields", "complaint"),
    [
        ((), {"max_tokens": 5}, "no parameter max_new_tokens"),
        (["max_tokens"], {"max_tokens": 5}, "rename it to max_new_tokens"),
        (["max_tokens"], {"max_completion_tokens": 5}, "rename it to max_new_tokens"),
        ((), {"temperature": 0}, '"temperature"'),
        ((), {"stop": "."}, '"stop"'),
        ((), {"tools": TOOLS}, '"tools"'),
        *(
            (READY_MADE, {name: value}, f'"{name}"')
            for name, value in {
                "frequency_penalty": 0.5,
                "logit_bias": {"1": 5},
                "logprobs": True,
                "n": 0,
                "response_format": {"type": "json_object"},
                "reasoning_effort": "low",
                "temperature": -1,
                "max_tokens": 0,
                "tool_choice": "required",
                "num_return_sequences": 2,
                "return_full_text": False,
            }.items()
        ),
        (READY_MADE, {"temprature": 0}, 'Did you mean "temperature"'),
        (READY_MADE, {"stream": "yes please"}, "stream: expected"),
        (READY_MADE, {"max_tokens": 1, "max_completion_tokens": 2}, "differ"),
        (READY_MADE, {"n": 2, "seed": 1}, "would be the same"),
        (READY_MADE, {"tools": TOOLS, "parallel_tool_calls": False}, "parallel_tool_calls"),
        (READY_MADE, {"tools": [{"function": {"name": "f", "strict": True}}]}, "strict"),
        (READY_MADE, {"tools": [{"type": "custom"}]}, r"tools\[0\]"),
    ],
)
def test_a_field_that_would_change_the_answer_is_never_ignored(declared, fields, complaint):
    with pytest.raises(InvalidInput, match=complaint):
        chat(declared, **fields)


def test_messages_reach_the_handler_as_a_chat_template_reads_them():
    parts = [{"type": "text", "text": "Rain"}, {"type": "text", "text": "in Ås?"}]
    sent = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": parts, "name": "Kari"},
        {"role": "assistant", "content": None, "tool_calls": [CALL], "audio": None},
        {"role": "tool", "content": "", "tool_call_id": "a1"},
    ]
    assert chat(messages=sent).items == [
        [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Rain\nin Ås?", "name": "Kari"},
            {"role": "assistant", "content": "", "tool_calls": [PARSED_CALL]},
            sent[3],
        ]
    ]


@pytest.mark.parametrize(
    ("message", "complaint"),
    [
        ("Hi", r"messages\[1\]: expected an object"),
        ({"role": "User", "content": "Hi"}, 'Did you mean "user"'),
        ({"role": "user", "contnet": "Hi"}, 'needs "content"'),
        ({"role": "user", "content": [{"type": "image_url"}]}, '"image_url" is not supported'),
        ({"role": "assistant", "tool_calls": [CALL]}, "ends with a tool call"),
        ({"role": "assistant", "tool_calls": [{"function": {"name": "f"}}]}, '"arguments"'),
    ],
)
def test_a_bad_message_is_refused(message, complaint):
    with pytest.raises(InvalidInput, match=complaint):
        chat(messages=[*HI, message])


def test_each_prompt_gets_n_choices_and_counts_once():
    decoded = decode(COMPLETIONS, prompt=["a", "b"], n=2)
    assert decoded.items == ["a", "a", "b", "b"]
    answers = ([{"generated_text": each}] for each in "wxyz")
    document = reply(decoded, *answers, usage=Usage(3, 5, "length"))
    choices = [(each["index"], each["text"], each["finish_reason"]) for each in document["choices"]]
    assert choices == [(index, text, "length") for index, text in enumerate("wxyz")]
    assert document["usage"] == {"prompt_tokens": 6, "completion_tokens": 20, "total_tokens": 26}
    with pytest.raises(TooLarge, match="max_items"):
        decode(COMPLETIONS, prompt=["a", "b"], n=101)
    with pytest.raises(InvalidInput, match="Token ids"):
        decode(COMPLETIONS, prompt=[1, 2])


def test_a_parsed_tool_call_is_the_same_streamed_or_not():
    message = {"role": "assistant", "tool_calls": [PARSED_CALL]}
    answer = [{"generated_text": [*HI, message]}]
    [choice] = reply(chat(tools=TOOLS), answer)["choices"]
    assert choice["message"] == {"role": "assistant", "content": None, "tool_calls": [CALL]}
    assert choice["finish_reason"] == "tool_calls"

    events = chat(tools=TOOLS, stream=True).events
    stream = events.piece(0, answer) + events.item_ended(0, CountedAnswer(answer, None))
    first, last = (each["choices"][0] for each in chunks(stream + events.end(None)))
    assert first["delta"] == {**choice["message"], "tool_calls": [{"index": 0, **CALL}]}
    assert last["finish_reason"] == "tool_calls"


@pytest.mark.parametrize(
    "answer",
    [
        *(None, 3, ["a", "b"], {"label": "good"}, {"role": "user", "content": "Hi"}),
        {"role": "assistant", "content": 3},
        [{"generated_text": HI}],
        [{"generated_text": "It may start with the prompt"}],
    ],
)
def test_an_answer_that_does_not_fit_is_an_error(answer):
    for decoded in (chat(()), decode(COMPLETIONS, (), prompt="It")):
        with pytest.raises(ModelFailed, match="does not fit"):
            reply(decoded, answer)


@pytest.mark.parametrize(
    ("answer", "shape"),
    [
        (None, "None"),
        (["secret", "secret"], "a list of 2, of which the first is text"),
        ({"secret": "secret"}, "a dict with 1 key"),
        (
            {"role": "assistant", "content": 7},
            'a dict with 2 keys ("role": text, "content": a number)',
        ),
    ],
)
def test_the_error_gives_the_answers_shape_and_not_its_content(answer, shape):
    with pytest.raises(ModelFailed) as raised:
        reply(chat(()), answer)
    assert f"It is {shape}. " in str(raised.value)
    assert "secret" not in str(raised.value)


@given(st.lists(st.tuples(st.integers(0, 2), st.text(min_size=1))), st.permutations(range(3)))
def test_a_stream_adds_up_to_the_whole_reply(pieces, endings):
    decoded = chat(n=3, stream=True, stream_options={"include_usage": True})
    texts = ["".join(text for at, text in pieces if at == index) for index in range(3)]
    usage, events = Usage(2, 7, "length"), decoded.events
    stream = b"".join(events.piece(index, text) for index, text in pieces)
    stream += b"".join(events.item_ended(at, CountedAnswer(texts[at], usage)) for at in endings)
    *sent, last = chunks(stream + events.end(None))
    assert (last["choices"], last["usage"]) == ([], reply(decoded, *texts, usage=usage)["usage"])
    for index, text in enumerate(texts):
        own = [each["choices"][0] for each in sent if each["choices"][0]["index"] == index]
        assert "".join(each["delta"].get("content", "") for each in own) == text
        rest = [None] * (len(own) - 1)
        assert [each["delta"].get("role") for each in own] == ["assistant", *rest]
        assert [each["finish_reason"] for each in own] == [*rest, "length"]


KEYS = ["role", "content", "type", "text", "tool_calls", "function", "name", "arguments", "strict"]
FIELDS = ["messages", "prompt", "tools", "tool_choice", "stop", "n", "seed", "temperature", "top_p"]
values = st.recursive(
    st.sampled_from([None, True, 0, 2, 0.5, 10**400, "", "user", "text", "{", CALL, *HI, *TOOLS]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner),
    max_leaves=8,
)


@given(st.booleans(), st.dictionaries(st.sampled_from([*FIELDS, "stream_options"]), values))
def test_any_fields_are_decoded_or_refused_as_the_callers_fault(is_chat, fields):
    route, usual = (CHAT, {"messages": HI}) if is_chat else (COMPLETIONS, {"prompt": "a"})
    with suppress(InvalidInput, TooLarge):
        decoded = decode(route, **{**usual, **fields})
        assert decoded.items
        assert set(decoded.parameters) <= set(READY_MADE)
