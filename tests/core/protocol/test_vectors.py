"""Vectors of floats have their own writer, whose bytes must be those of `json`."""

import json
import math
import sys

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from surehand.core.protocol import vectors
from surehand.core.protocol.long_json import dump_answers

EDGES = [0.0, -0.0, 1.0, 1e-4, 1e-5, 1e15, 1e16, 2.0**-13, 2.0**53]
AROUND_EDGES = [math.nextafter(edge, way) for edge in EDGES for way in (-math.inf, edge, math.inf)]
FLOATS = st.sampled_from(["f2", "f4", "f8", ">f4"])


def as_json(answers):
    lists = [[x if math.isfinite(x) else None for x in each.tolist()] for each in answers]
    return json.dumps(lists, separators=(",", ":")).encode()


@given(st.lists(FLOATS.flatmap(lambda kind: arrays(kind, st.integers(30, 40))), max_size=2))
@example([np.array(AROUND_EDGES * 2, kind) for kind in ("f4", "f8")])
def test_vectors_are_written_as_json_writes_them(answers):
    assert dump_answers(answers) == as_json(answers)


@pytest.mark.parametrize("kind", ["f2", "f4", "f8"])
def test_the_quick_writer_takes_numbers_of_every_size(kind):
    random = np.random.default_rng(0)
    vector = (random.normal(size=20_000) * 10 ** random.uniform(-7, 4, 20_000)).astype(kind)
    assert b"[%b]" % vectors.dump_vector(vector) == as_json([vector])


def test_other_answers_may_follow_a_vector():
    answers = [np.ones(32), None, {"a": b"a"}, np.ones((32, 1), int)]
    assert json.loads(dump_answers(answers)) == [[1] * 32, None, {"a": {"b64": "YQ=="}}, [[1]] * 32]


def test_a_worker_without_pydantic_writes_the_same(monkeypatch):
    monkeypatch.setitem(sys.modules, "pydantic", None)
    monkeypatch.setattr(vectors, "_writer", vectors._writer.__wrapped__)
    answers = [np.linspace(0, 1, 40)]
    assert vectors.dump_vector(answers[0]) is None
    assert dump_answers(answers) == as_json(answers)
