"""The dashboard and the alerts in plugins/, on a real Prometheus that scrapes a running server."""

import itertools
import json
import re
import subprocess
from contextlib import contextmanager

import pytest
import yaml

from support.probes import PROBE, probe
from support.servers import HOSTS, REPO, at_once, pack, running, serve
from surehand.cli.ports import free_ports

ALERTS = REPO / "plugins/prometheus-alerts.yaml"
RULES = {rule["alert"]: rule for rule in yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]}
DASHBOARD = json.loads((REPO / "plugins/grafana-dashboard.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]
GUIDE = (REPO / "docs/guides/metrics.md").read_text()
NOT_ON_TORCHSERVE = re.compile("_bucket|queue_items|workers_ready|queue_full")
FALLBACK = "SurehandPrecisionFallback"


@contextmanager
def prometheus(folder, server):
    """Yields the Prometheus that scrapes `server`, with `query` to evaluate an expression."""
    (port,) = free_ports(1)
    target = (server.metrics_url or server.url).split("/")[2]
    config = {
        "global": {"scrape_interval": "250ms"},
        "rule_files": [str(ALERTS)],
        "scrape_configs": [{"job_name": "models", "static_configs": [{"targets": [target]}]}],
    }
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
    command = ["prometheus", "--config.file=prometheus.yaml", "--storage.tsdb.path=data"]
    with running([*command, f"--web.listen-address=127.0.0.1:{port}"], folder) as monitor:
        monitor.url = f"http://127.0.0.1:{port}"

        def query(expression):
            variables = {"$__rate_interval": "5m", "$job": "models", "$model": server.name}
            for name, value in variables.items():
                expression = expression.replace(name, value)
            answer = monitor.post("/api/v1/query", data={"query": expression})
            assert answer.is_success, answer.text
            return [each for each in answer.json()["data"]["result"] if each["value"][1] != "NaN"]

        monitor.query = query
        monitor.wait_for(lambda: monitor.get("/-/ready").is_success, "Prometheus")
        yield monitor


def repeat_until_seen(monitor, traffic, *expressions):
    for expression in expressions:
        while not monitor.query(expression):
            (before,) = monitor.wait_for(lambda: monitor.query("timestamp(up)"), "a scrape")
            traffic()
            later = f"timestamp(up) > {before['value'][1]}"
            monitor.wait_for(lambda later=later: monitor.query(later), "the next scrape")


def true_alerts(monitor):
    return {name for name, rule in RULES.items() if monitor.query(rule["expr"])}


@pytest.mark.timeout(180)
def test_every_panel_and_alert_sees_the_built_in_server(tmp_path):
    flags = ["--set", "max_queue=4", "--set", f"handler.sabotage={tmp_path / 'sabotage'}"]
    with probe(tmp_path, *flags) as server, prometheus(tmp_path, server) as monitor:

        def cause(name, traffic):
            assert name not in true_alerts(monitor)
            repeat_until_seen(monitor, traffic, RULES[name]["expr"])

        is_healthy = 'rate(surehand_requests_total{code="invalid_input"}[5m]) > 0'
        repeat_until_seen(monitor, lambda: (server.v1([1]), server.v1(["refuse"])), is_healthy)
        assert not true_alerts(monitor)
        for variable in DASHBOARD["templating"]["list"][1:]:
            selector, label = re.fullmatch(
                r"label_values\((.*), (\w+)\)", variable["query"]
            ).groups()
            assert {each["metric"][label] for each in monitor.query(selector)} < {"models", "probe"}

        cause("SurehandServerErrors", lambda: server.v1(["raise"]))
        cause(
            "SurehandOverloaded", lambda: at_once(lambda n: server.v1([n] * 3, pause=0.2), range(8))
        )
        cause(
            "SurehandLongWaits",
            lambda: at_once(lambda n: server.v1([n], pause=0.7, mark=f"m{n}"), range(4)),
        )
        server.predict(["hungry"] * 8)
        crashes = iter(range(1000))
        cause("SurehandWorkerRestarts", lambda: server.v1(["die"], mark=f"m{next(crashes)}"))
        server.predict([1])
        (tmp_path / "sabotage").touch()
        cause("SurehandLoadFailed", lambda: [each.kill() for each in server.descendants()[:1]])
        repeat_until_seen(monitor, lambda: None, RULES["SurehandNoWorker"]["expr"])
        assert [query for query in QUERIES if not monitor.query(query)] == []
        assert true_alerts(monitor) == set(RULES) - {"SurehandDown", FALLBACK}
        server.process.terminate()
        monitor.wait_for(lambda: "SurehandDown" in true_alerts(monitor), "the server's end")


@pytest.mark.timeout(180)
def test_what_torchserves_endpoint_supports(tmp_path):
    archive = pack(PROBE, tmp_path, "--no-trial", "--set", f"handler.sabotage={tmp_path / 'bad'}")
    with (
        serve(archive, "--workers", 1, host="torchserve") as server,
        prometheus(tmp_path, server) as monitor,
    ):
        faults = [each for each in QUERIES if re.search("restarts|failed", each)]
        plain = [
            each for each in QUERIES if each not in faults and not NOT_ON_TORCHSERVE.search(each)
        ]

        def traffic():
            server.v1(["raise"])
            server.predict(["hungry"] * 8)
            server.predict([0] * 2000)  # The chunks grow again.

        repeat_until_seen(monitor, traffic, *plain, RULES["SurehandServerErrors"]["expr"])
        restarts = RULES["SurehandWorkerRestarts"]["expr"]
        repeat_until_seen(monitor, lambda: (server.v1(["die"]), server.v1([1])), restarts)
        (tmp_path / "bad").touch()
        server.v1(["die"])
        repeat_until_seen(
            monitor, lambda: server.v1([1]), *faults, RULES["SurehandLoadFailed"]["expr"]
        )
        assert not any(monitor.query(each) for each in QUERIES if NOT_ON_TORCHSERVE.search(each))
        server.process.terminate()
        monitor.wait_for(lambda: "SurehandDown" in true_alerts(monitor), "the server's end")
        rows = re.findall(r"(?m)^\| `(Surehand\w+)` \|.*\| (Yes|No) \|$", GUIDE)
        works = true_alerts(monitor) | {FALLBACK}  # The next test shows that one.
        assert dict(rows) == {name: "Yes" if name in works else "No" for name in RULES}


@pytest.mark.timeout(180)
@pytest.mark.parametrize("host", HOSTS)
def test_the_audit_shows_in_its_alert_and_in_the_guides_query(host, tmp_path):
    settings = "--set", "precision=int8", "--set", "agreement=99.5", "--set", "device=cpu"
    archive = pack(REPO / "tests/services/audited.py", tmp_path, "--no-trial", *settings)
    agreement, seeds = re.search(r"(?s)```promql\n(.*?)```", GUIDE)[1], itertools.count()
    with (
        serve(archive, "--workers", 1, host=host) as server,
        prometheus(tmp_path, server) as monitor,
    ):

        def send(margin):
            server.predict([[next(seeds), margin] for _ in range(10)])

        repeat_until_seen(monitor, lambda: send(2), f"({agreement}) == 1")
        assert not true_alerts(monitor)
        repeat_until_seen(
            monitor, lambda: send(1e-4), RULES[FALLBACK]["expr"], f"({agreement}) < 1"
        )


def requests(**steps):
    return {f'surehand_requests_total{{code="{code}"}}': f"0+{n}x60" for code, n in steps.items()}


def waits(quick):
    return {
        f'surehand_queue_seconds_bucket{{le="{bound}"}}': f"0+{count}x60"
        for bound, count in [("1.0", quick), ("2.5", 100), ("+Inf", 100)]
    }


# Each series has a value a minute. A case has series that must fire the alert, the first minute in
# which they do, and series that must never fire it.
CASES = {
    "SurehandDown": (
        {"up{}": "1 1 0x60", "surehand_loads_total{}": "1 1 stale"},
        4,
        {"up{}": "1 1 0x60"},
    ),
    "SurehandNoWorker": (
        {"surehand_workers_ready{}": "1 0x60"},
        6,
        {"surehand_workers_ready{}": "0x3 1 0x3 1x60"},
    ),
    "SurehandServerErrors": (
        requests(ok=94, model_failed=3, deadline_exceeded=3),
        6,
        requests(ok=46, model_failed=4, invalid_input=25, forbidden=25),
    ),
    "SurehandOverloaded": (requests(ok=98, queue_full=2), 11, requests(ok=200, queue_full=1)),
    "SurehandLongWaits": (waits(quick=90), 16, waits(quick=96)),
    "SurehandWorkerRestarts": (
        {
            'surehand_restarts_total{cause="crash"}': "0x20 1 2x40",
            'surehand_restarts_total{cause="hang"}': "0x24 1x40",
        },
        25,
        {'surehand_restarts_total{cause="crash"}': "0x20 1 2x20 0x5 1x20"},
    ),
    "SurehandLoadFailed": (
        {'surehand_loads_total{outcome="failed"}': "0x4 1x60"},
        5,
        {
            'surehand_loads_total{outcome="ok"}': "0+1x60",
            'surehand_loads_total{outcome="failed"}': "1x60",
        },
    ),
    FALLBACK: (
        {"surehand_audit_fallbacks_total{}": "0x4 1x60"},
        5,
        {"surehand_audit_fallbacks_total{}": "1x60"},
    ),
}


def promtool(*arguments):
    result = subprocess.run(["promtool", *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_rules_are_valid():
    promtool("check", "rules", ALERTS)


@pytest.mark.parametrize("name", RULES)
def test_an_alert_fires_in_time_and_only_on_its_fault(name, tmp_path):
    bad, minute, good = CASES[name]

    def case(series, is_firing):
        labels = '{job="j",instance="i",model="m",'
        firing = f'count(ALERTS{{alertname="{name}",alertstate="firing"}})'
        return {
            "input_series": [
                {"series": key.replace("{", labels), "values": values}
                for key, values in series.items()
            ],
            "promql_expr_test": [
                {
                    "expr": firing,
                    "eval_time": f"{at}m",
                    "exp_samples": [{"value": 1}] if fires else [],
                }
                for at, fires in is_firing.items()
            ],
            "interval": "1m",
        }

    tests = [
        case(bad, {minute - 1: False, minute: True}),
        case(good, dict.fromkeys(range(60), False)),
    ]
    (tmp_path / "test.yaml").write_text(
        yaml.safe_dump({"rule_files": [str(ALERTS)], "tests": tests})
    )
    promtool("test", "rules", tmp_path / "test.yaml")


def test_the_guides_handler_gives_the_lines_shown(tmp_path):
    (tmp_path / "shouting.py").write_text(re.search(r"(?s)```python\n(.*?)```", GUIDE)[1])
    shown = re.search(r"(?s)```text\n(.*?)```", GUIDE)[1].splitlines()
    with serve(tmp_path / "shouting.py") as server:
        server.post("/predictions/shouting", json=["Hi", "Hello"], headers={"X-Team": "search"})
        assert shown
        assert set(shown) <= set(server.get("/metrics").text.splitlines())
