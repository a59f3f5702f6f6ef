"""The guides to lookups and to chaining, and `surehand.call` between a server's models."""

import re
import shlex
import subprocess
import sys

import pytest

from support.projects import write_tree
from support.servers import REPO, at_once, pack, serve

OTHERS = """
import asyncio
import surehand
from surehand import Handler, Request

class Relay(Handler):
    '''Passes each item on to the first model in its "route", and the last one describes it.'''

    examples = [{"route": ["relay2"]}]
    cancelled = 0

    async def preprocess(self, item: dict, request: Request):
        if route := item["route"]:
            [answer] = await surehand.call(route[0], [{**item, "route": route[1:]}])
            return answer
        if item.get("hang"):
            try:
                await asyncio.Event().wait()
            finally:
                self.cancelled += 1
        tenant = request.headers.get("x-tenant")
        return {"id": request.id, "tenant": tenant, "cancelled": self.cancelled, **item}

    def predict(self, items):
        return items
"""


def guide(name, language):
    text = (REPO / "docs/guides" / name).read_text()
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", text)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("calls")
    voicemail, stand_ins = guide("chaining.md", "python")
    files = {
        "quotas/quotas.py": guide("lookups.md", "python")[0],
        "voicemail/voicemail.py": voicemail,
        "stand_ins/models.py": stand_ins.partition("models =")[0],
        "relay/relay.py": OTHERS,
    }
    write_tree(folder, files)
    _, *make_database = shlex.split(guide("lookups.md", "sh")[0].partition("\nsurehand")[0])
    subprocess.run([sys.executable, *make_database], cwd=folder, check=True)
    sources = {
        "quotas": "quotas/quotas.py",
        "voicemail": "voicemail/voicemail.py",
        "transcribe": "stand_ins/models.py:Transcribe",
        "sentiment": "stand_ins/models.py:Sentiment",
        "relay2": "relay/relay.py",
    }
    flags = "--set", "device=cpu", "--set", "workers=1"
    for name, source in sources.items():
        pack(folder / source, folder / "dist", "--no-trial", *flags, name=name)
    # Its example calls another model, which the trial does not have.
    pack(folder / "relay/relay.py", folder / "dist", *flags, "--set", "timeout=2", name="relay")
    return folder / "dist/model-store"


@pytest.fixture(scope="module", params=["kserve", "torchserve"])
def server(request, store):
    with serve(store, host=request.param) as server:
        server.is_built_in = request.param == "kserve"
        yield server


pytestmark = pytest.mark.slow


def relay(server, *route, headers=None, **item):
    return server.post("/predictions/relay", json={"route": route, **item}, headers=headers)


def test_the_lookups_guide_gives_every_answer_shown(server):
    exchanges = re.findall(r"(?m)^\$ (curl .*)\n(.*)$", guide("lookups.md", "console")[0])
    assert len(exchanges) == 3
    for line, shown in exchanges:
        curl = [*shlex.split(line.replace("localhost:8080", server.url)), "-s", "--noproxy", "*"]
        assert subprocess.run(curl, capture_output=True, text=True).stdout == shown


def test_the_chaining_guides_handler_gives_each_caller_its_own_answer(server):
    def send(text):
        headers = {"content-type": "audio/wav"}
        return server.post("/predictions/voicemail", content=text, headers=headers).json()

    texts = [f"{number} {'good' if number % 2 else 'bad'}" for number in range(32)]
    assert at_once(send, texts) == [
        {"text": text, "label": "POSITIVE" if "good" in text else "NEGATIVE"} for text in texts
    ]


def test_a_call_carries_the_headers_and_on_the_built_in_server_the_id(server):
    answer = relay(server, "relay2/1.0", headers={"X-Tenant": "a", "X-Request-Id": "r1"}).json()
    assert answer["tenant"] == "a"
    assert (answer["id"] == "r1") == server.is_built_in


@pytest.mark.parametrize(
    ("route", "status", "code", "text"),
    [
        (["relay"], 500, "call_cycle", "relay -> relay"),
        (["relay2", "relay"], 500, "call_cycle", "relay -> relay2 -> relay"),
        (["relay3"], 500, "unknown_model", 'calling "relay3"'),
        (["relay2/7"], 500, "unknown_model", "no such model"),
        (["../ping"], 500, "unknown_model", "model"),
        (["sentiment"], 400, "invalid_input", "[0]: expected text"),
    ],
)
def test_a_call_that_fails_names_the_cause(server, route, status, code, text):
    response = relay(server, *route)
    assert (response.status_code, response.json()["code"]) == (status, code)
    assert text in response.json()["error"]


def test_the_first_models_deadline_ends_the_call(server):
    assert relay(server, "relay2", hang=True).status_code == 504
    if server.is_built_in:  # TorchServe does not tell a worker that its caller has left.
        server.wait_for(lambda: relay(server, "relay2").json()["cancelled"], "the cancellation")
        assert server.metric("restarts_total") == 0
