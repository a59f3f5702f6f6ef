"""The audit of a lower precision, on both servers."""

import itertools

import pytest

from support.servers import HOSTS, REPO, pack, serve

pytestmark = pytest.mark.slow

HANDLER = REPO / "tests/services/audited.py"
SETTINGS = "--set", "precision=int8", "--set", "agreement=99.5", "--set", "device=cpu"


@pytest.mark.parametrize("host", HOSTS)
def test_an_idle_worker_audits_itself_and_a_shift_makes_it_fall_back(host, tmp_path):
    seeds = itertools.count(987_654_000)

    def send(margin):
        return server.predict([[next(seeds), margin] for _ in range(10)])

    def audited(outcome):
        return server.metric("audited_items_total", outcome=outcome, model="model")

    archive = pack(HANDLER, tmp_path, "--no-trial", *SETTINGS)
    with serve(archive, "--workers", 1, host=host) as server:
        send(2)
        server.wait_for(lambda: audited("agreed") == 10, "the audits, with no further request")
        assert server.metric("chunk_items_sum") == 10
        assert server.metric("requests_total") == 1
        page = server.http.get(server.metrics_url or f"{server.url}/metrics").text
        [calls] = [line for line in page.splitlines() if line.startswith("audited_calls_total")]
        assert float(calls.split()[-1]) == 10
        assert not server.metric("audit_fallbacks_total")
        server.wait_for(lambda: send(1e-4) and server.metric("audit_fallbacks_total"), "the alarm")
        assert audited("disagreed") >= 13
        assert send(1e-4) + send(1e-4) == [1] * 20
        server.wait_for(lambda: "agreement is below 99.5%" in server.log, "the log's line")
        assert "987654" not in server.log


def test_a_crash_in_an_audit_fails_no_request_and_pauses_the_audit():
    seeds = itertools.count()

    def send():
        assert server.predict([[next(seeds), 2]], fault="crash") == [1]
        return server.metric("restarts_total")

    with serve(HANDLER, *SETTINGS) as server:
        server.wait_for(send, "the crash")
        assert "It was auditing an item in float32" in server.log
        send()
        before = next(seeds)
        # Each turn leaves the worker idle for long enough to begin an audit.
        server.wait_for(lambda: send() and next(seeds) > before + 50, "more requests")
        assert server.metric("restarts_total") == 1
