"""The audit on real models, with a clock that the tests move."""

import logging
import time
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from services.audited import Audited

from support.huggingface_models import TEXTS, text_model
from support.precisions import client_in, product_dtypes
from surehand import TextClassifier, TextGenerator, metrics
from surehand.core.acceleration.float32 import wants_float32
from surehand.core.engine import audit, reservoir
from surehand.core.engine.model_info import model_info_of
from surehand.core.engine.observer import Observer
from surehand.core.engine.reservoir import Reservoir
from surehand.core.engine.scheduler import Job
from surehand.core.metrics.recording import take_updates
from surehand.core.telemetry import Metric
from surehand.testing import Client, SetupError

CLEAR, UNDECIDED = 2, 1e-4


class Host(Observer):
    """Sends requests, and calls an idle engine when it asks."""

    def __init__(self, client, clock):
        self.client, self.engine, self.clock = client, client._engine, clock
        self.engine.observer = self
        self.outcomes, self.totals = Counter(), Counter()

    def measure(self, metric, value=1, label="", /):
        self.totals[metric] += 1 if metric.buckets else value
        if metric is Metric.AUDITED_ITEMS_TOTAL and value:
            self.outcomes[label] += value

    def idle(self):
        while (seconds := self.engine.seconds_until_idle_step) is not None:
            self.clock.now += seconds + 1e-6
            self.engine.step()

    def send_and_idle(self, items, **parameters):
        answers = []
        for item in items:
            answers += self.client.predict([item], **parameters)
            self.idle()
        return answers


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=time.monotonic(), monotonic=lambda: clock.now)
    monkeypatch.setattr(audit, "time", clock)
    return clock


def host_of(clock, handler=Audited, agreement=99.5):
    return Host(Client(handler, ".", device="cpu", precision="int8", agreement=agreement), clock)


def items(margin, count, first=0):
    return [[seed, margin] for seed in range(first, first + count)]


def test_steady_traffic_passes_and_a_shift_falls_back_to_float32(clock, caplog):
    host = host_of(clock)
    host.send_and_idle(items(CLEAR, 100))
    assert host.outcomes == {"agreed": 100}
    assert host.totals[Metric.CHUNK_ITEMS] == host.engine.items_answered == 100
    shifted = items(UNDECIDED, 100)
    assert 0 in host.send_and_idle(shifted)
    assert host.totals[Metric.AUDIT_FALLBACKS_TOTAL] == 1
    assert host.client.predict(shifted) == [1] * 100
    assert host.engine.seconds_until_idle_step is None
    assert "agreement is below 99.5%" in model_info_of(host.engine).fallback
    assert caplog.text.count("Falling back to float32") == 1
    assert not wants_float32.get()


@pytest.mark.parametrize("kind", [list, torch.tensor])
def test_one_input_counts_once_however_it_is_spelt(clock, kind):
    kept = []  # So that no tensor gets an earlier one's address.

    class Padded(Audited):
        def preprocess(self, text: str):
            kept.append(kind(super().preprocess((int(text), UNDECIDED))))
            return kept[-1]

        def predict(self, rows):
            return super().predict([list(row) for row in rows])

    host = host_of(clock, Padded, agreement=100)
    wrong = next(str(n) for n in range(99) if host.send_and_idle([str(n)]) == [0])
    host.send_and_idle([wrong + " " * (count // 2) for count in range(60)])
    assert host.outcomes["disagreed"] == 1
    assert not host.engine.fallbacks


def test_a_worker_that_is_never_idle_is_audited_in_a_hundredth_of_its_time(clock):
    spent = Counter()

    class Timed(Audited):
        def preprocess(self, item):
            return item

        def predict(self, rows):
            seconds = 0.03 if wants_float32.get() else 0.01
            clock.now += seconds
            spent[wants_float32.get()] += seconds
            return rows

    host = host_of(clock, Timed)
    for item in items(CLEAR, 3000):
        host.client.predict([item])
    assert spent[True] / spent.total() == pytest.approx(0.01, rel=0.1)


def test_an_idle_worker_audits_ten_times_as_often_after_four_misses(clock):
    class Wrong(Audited):
        def predict(self, rows):
            clock.now += 0.1 * wants_float32.get()
            return [wants_float32.get()] * len(rows)

    host, waits = host_of(clock, Wrong), []
    host.client.predict(items(CLEAR, 10))
    for _ in range(7):
        waits.append(host.engine.seconds_until_idle_step)
        clock.now += waits[-1] + 1e-6
        host.engine.step()
    assert waits[1:] == pytest.approx([10, 10, 10, 1, 1, 1], abs=0.2)


def test_an_audit_waits_for_an_idle_moment_and_a_request_goes_first(clock):
    host = host_of(clock)
    clock.now += 3600
    host.client.predict(items(CLEAR, 5))
    host.engine.step()
    clock.now += 2 * audit.IDLE_SECONDS
    host.client.predict(items(CLEAR, 5, first=5))
    assert not host.outcomes
    clock.now += 2 * audit.IDLE_SECONDS
    host.engine.step()
    assert host.outcomes == {"agreed": 1}


def test_a_failure_in_float32_harms_nothing_and_logs_no_input(clock, caplog):
    caplog.set_level(logging.DEBUG)
    host = host_of(clock)
    assert host.send_and_idle(items(CLEAR, 20), fault="a secret") == [1] * 20
    assert host.outcomes == {"failed": 20}
    assert not host.engine.fallbacks
    assert not host.engine.health._failures
    assert caplog.text.count("ValueError") == 1
    assert "secret" not in caplog.text


def test_an_answer_that_cannot_be_compared_counts_as_failed(clock):
    class Odd(Audited):
        def postprocess(self, label):
            return [{"label": np.array([1, 2]), "score": 0.9}]

    host = host_of(clock, Odd)
    host.send_and_idle(items(CLEAR, 2))
    assert host.outcomes == {"failed": 2}


def test_the_audit_moves_no_gauge(clock):
    seen = metrics.Gauge("audited_seen", "Items so far.")

    class Counting(Audited):
        def postprocess(self, label):
            seen.inc()
            return label

    host = host_of(clock, Counting)
    host.send_and_idle(items(CLEAR, 3))
    seen.inc()
    assert host.outcomes == {"agreed": 3}
    assert [each.value for each in take_updates() if "audited_seen" in str(each)] == [4]


def test_items_that_are_slow_to_copy_do_not_hold_up_their_request(clock, monkeypatch):
    def offer(*_):
        clock.now += 0.01

    monkeypatch.setattr(Reservoir, "offer", offer)
    host, started = host_of(clock), clock.now
    host.client.predict(items(CLEAR, 100))
    assert clock.now - started == pytest.approx(0.01)


@pytest.mark.parametrize(("labels", "outcome"), [(2, "agreed"), (1, "disagreed")])
def test_a_score_counts_only_if_the_model_has_one_label(clock, labels, outcome):
    class Scored(Audited):
        def load(self, model_dir, device):
            super().load(model_dir, device)
            return SimpleNamespace(config=SimpleNamespace(num_labels=labels))

        def preprocess(self, item: tuple[int, str]):
            return item

        def predict(self, pairs):
            score = 0.9 if wants_float32.get() else 0.8
            return [{"label": label, "score": score} for _, label in pairs]

    host = host_of(clock, Scored)
    host.client.predict(list(enumerate("aa")))
    host.idle()
    assert host.outcomes == {outcome: 2}


@pytest.mark.parametrize("precision", ["int8", "bfloat16"])
def test_an_encoder_is_audited_against_its_own_float32_weights(clock, precision):
    folder = text_model("BertForSequenceClassification")
    expected = Client(TextClassifier, folder, device="cpu").predict(TEXTS, top_k=None)
    host = Host(client_in(precision, TextClassifier, folder, agreement=99.5), clock)
    assert host.client.predict(TEXTS, top_k=None) != expected
    with product_dtypes() as seen:
        host.idle()
    assert seen == {torch.float32}
    assert host.outcomes.total() == len(set(TEXTS))
    host.engine.audit.has_fallen_back = True
    assert host.client.predict(TEXTS, top_k=None) == expected


def test_an_own_module_keeps_its_float32_weights_in_half_precision(clock):
    host = Host(client_in("bfloat16", Audited, ".", agreement=99.5), clock)
    assert 0 in host.send_and_idle(items(UNDECIDED, 100))
    assert host.client.predict(items(UNDECIDED, 100)) == [1] * 100


@pytest.mark.parametrize(
    "settings",
    [{"precision": "int8"}, {"agreement": "99.5%"}, {"agreement": 99, "precision": "tf32"}],
)
def test_there_is_no_audit_without_both_the_setting_and_a_lower_precision(settings):
    assert Client(Audited, ".", device="cpu", **settings)._engine.audit is None


@pytest.mark.parametrize(
    ("precision", "line"), [("int8", "Auditing int8 against float32"), ("native", "Not auditing")]
)
def test_the_log_says_whether_agreement_takes_effect(precision, line, caplog):
    with caplog.at_level("INFO", "surehand"):
        Client(Audited, ".", device="cpu", precision=precision, agreement=99.5)
    assert line in caplog.text


class LooksUp(Audited):
    async def preprocess(self, item):
        return item


@pytest.mark.parametrize(
    ("handler", "model", "cause"),
    [(LooksUp, None, "may not run twice"), (TextGenerator, "GPT2LMHeadModel", "generated answers")],
)
def test_a_handler_that_cannot_be_audited_is_refused(handler, model, cause):
    with pytest.raises(SetupError, match=f"{cause}.* Remove the setting agreement"):
        Client(handler, text_model(model) if model else ".", precision="int8", agreement=99)


@given(st.lists(st.one_of(st.none(), st.integers(0, 3000))))
def test_the_sample_stays_within_its_count_and_bytes(sizes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reservoir, "MAX_BYTES", 2000)
        patch.setattr(reservoir, "MAX_ITEMS", 3)
        sample, taken = Reservoir(), []
        for size in sizes:
            if size is not None:
                sample.offer(Job([b"x" * size]), 0, size)
            elif sample:
                taken.append(sample.take())
            assert len(sample) <= 3
            assert sum(map(len, sample._held.values())) == sample.bytes <= 2000
    assert all(len(each.item) == each.answer for each in taken)
    assert len({each.item for each in taken}) == len(taken)


def test_each_item_of_a_large_request_is_as_likely_to_be_sampled():
    job, quarters = Job(range(400)), Counter()
    for seed in range(60):
        sample = Reservoir()
        sample._random.seed(seed)
        for index in job.items:
            sample.offer(job, index, None)
        quarters.update(sample.take().item // 100 for _ in range(len(sample)))
    assert [quarters[each] for each in range(4)] == pytest.approx([240] * 4, rel=0.2)
