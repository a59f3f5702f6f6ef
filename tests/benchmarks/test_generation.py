"""The generation benchmark's callers, counting and report. Nothing here asserts a speed."""

import asyncio
import json
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from benchmarks.generation import callers
from benchmarks.generation.models import MODELS, Reference, split_prompts
from benchmarks.generation.report import Row, to_markdown
from benchmarks.generation.runner import WORKLOADS, Plan, started
from benchmarks.generation.servers import ENTRANTS, Entrant, Files
from support.huggingface_models import text_model


class Shouter:
    """Answers in capitals once `together` requests are open. A stream of "long" never ends."""

    def __init__(self, together=1):
        self.open, self.seen = 0, []
        self._together, self._is_full = together, asyncio.Event()

    async def complete(self, request):
        body = await request.json()
        prompt = body["prompt"]
        self.seen.append((prompt, self.open))
        self.open += 1
        try:
            if self.open == self._together:
                self._is_full.set()
            await self._is_full.wait()
            if prompt == "refuse":
                return web.Response(status=503, text="busy")
            answer = {"error": "lost"} if prompt == "break" else self._choices(prompt.upper())
            if not body["stream"] or prompt == "whole":
                return web.json_response(answer)
            response = web.StreamResponse(headers={"content-type": "text/event-stream"})
            await response.prepare(request)
            for document in (self._choices(""), answer) if prompt else ():
                await response.write(f"data: {json.dumps(document)}\n\n".encode())
            if prompt == "long":
                await asyncio.Future()
            await response.write(b"data: [DONE]\n\n")
            return response
        finally:
            self.open -= 1

    def _choices(self, text):
        return {"choices": [{"text": text}]}

    def run(self, workload, *arguments):
        async def main():
            app = web.Application()
            app.router.add_post("/v1/completions", self.complete)
            async with TestServer(app) as server:
                route = callers.Completions(f"http://127.0.0.1:{server.port}")
                async with callers.calling(route) as caller:
                    return await asyncio.wait_for(workload(caller, *arguments), 30)

        return asyncio.run(main())


def test_callers_share_the_prompts_and_call_at_once():
    server, prompts = Shouter(together=4), list("abcdefghij")
    work = server.run(callers.share, prompts, 8, 4)
    assert sorted(work.answers) == [(each, each.upper()) for each in prompts]
    assert max(others for _, others in server.seen) == 3


def test_callers_stop_at_enough_answers():
    work = Shouter().run(callers.share, list("abcdefghij"), 8, 1, 3)
    assert [prompt for prompt, _ in work.answers] == list("abc")


@pytest.mark.parametrize(("prompt", "reason"), [("refuse", "503: busy"), ("break", "lost")])
def test_a_failed_request_is_not_counted_as_work(prompt, reason):
    with pytest.raises(callers.Failed, match=reason):
        Shouter().run(callers.share, ["a", prompt, "b"], 8, 2)


def test_newcomers_arrive_while_every_stream_runs():
    server = Shouter()
    assert len(server.run(callers.first_token_waits, ["a", "b"], ["long"] * 3)) == 2
    assert server.seen[3:] == [("a", 3), ("b", 3)]


@pytest.mark.parametrize(
    ("prompt", "reason"), [("", "any text"), ("whole", "not with a stream"), ("break", "lost")]
)
@pytest.mark.parametrize("is_newcomer", [True, False])
def test_no_wait_is_reported_for_a_stream_that_failed(prompt, reason, is_newcomer):
    prompts = ([prompt], ["long"]) if is_newcomer else (["a"], [prompt])
    with pytest.raises(callers.Failed, match=reason):
        Shouter().run(callers.first_token_waits, *prompts)


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_no_prompt_repeats_or_was_seen_by_tune(model):
    measured, for_tuning = split_prompts(model, 120, 80)
    assert len({*measured, *for_tuning}) == 200


@pytest.fixture(scope="module")
def tiny():
    return Path(text_model("LlamaForCausalLM", max_position_embeddings=512, eos_token_id=None))


def test_agreement_ends_at_the_first_different_token(tiny, tmp_path):
    reference = Reference(tiny, [], tmp_path)
    reference.answers = {"one": "a b c d", "two": "e f"}
    assert reference.score([("one", "a b x d e"), ("two", " e f")]) == {
        "answers": 2,
        "equal": 1,
        "tokens": 7,
        "expected_tokens": 6,
        "agreeing_tokens": 4,
    }


def row(title, crowd, peer_precision=None, agreeing=100, **others):
    counts = {"answers": 2, "equal": 1, "tokens": 100, "expected_tokens": 100}
    figures = {name: [figure] for name, figure in {"crowd": crowd, **others}.items()}
    return Row(title, "", peer_precision, figures, counts | {"agreeing_tokens": agreeing})


def test_each_target_is_judged_against_the_fastest_peer_of_its_kind():
    rows = {
        "surehand": row("ours", 90, first_alone=100, first_beside=350),
        "tuned": row("tuned", 150, agreeing=40, lone=30),
        "release": row("release", 20),
        "a": row("exact", 60, "float32", lone=40),
        "b": row("lossy", 100, "int8", lone=35),
        "c": row("broken", 900, "float32"),
        "d": row("wrong", 800, "int8", agreeing=5),
    }
    rows["c"].failure = "It answered 500."
    report = to_markdown("A model", rows).replace("\N{MULTIPLICATION SIGN}", "x")
    assert report.splitlines()[-9:] == [
        "|  | Compared with | Ratio | Target | Met |",
        "|---|---|---|---|---|",
        "| 16 callers, default settings | release | 4.50x | at least 3x | Yes |",
        "| 16 callers, default settings | exact | 1.50x | at least 1x | Yes |",
        "| 16 callers, tuned | lossy | 1.50x | at least 2x | No |",
        "| One caller, tuned | exact | 0.75x | at least 1x | No |",
        "| First token beside 8 streams, default settings | Its wait alone | 3.50x | at most 3x | No |",  # noqa: E501
        "",
        "broken failed. It answered 500.",
    ]
    assert "| tuned | 150.0 |  | 30.0 |  |  | 1 of 2 | 40% |" in report


def test_speed_with_wrong_answers_meets_no_target():
    rows = {"surehand": row("ours", 90, agreeing=60), "release": row("release", 20)}
    assert "| No: its answers differ |" in to_markdown("A model", rows)


def test_a_real_server_is_measured_and_one_that_cannot_start_is_reported(tiny, tmp_path):
    def refuse(files, flags):
        raise RuntimeError("A traceback\nNo such model.")

    entrants = {"surehand": ENTRANTS["surehand"], "absent": Entrant("absent", refuse)}
    rows = {name: Row(name) for name in entrants}
    plan = Plan(Reference(tiny, list("abcdefghij"), tmp_path), WORKLOADS, 1)
    with started(entrants, Files(tiny, True, tmp_path, tmp_path), rows) as servers:
        plan.measure(servers["surehand"], rows["surehand"])
    assert (rows["surehand"].failure, rows["absent"].failure) == (None, "No such model.")
    assert len(rows["surehand"].figures) == 5
    assert rows["surehand"].counts["answers"] == 11
    assert rows["surehand"].counts["tokens"] > 0
