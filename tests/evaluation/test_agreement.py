import numpy as np
import pytest
from scipy.stats import beta

from surehand.core.engine.agreement import agree
from surehand.evaluation.agreement import Agreement, items_to_show

VECTOR = np.random.default_rng(0).normal(size=64)


def scored(*scores):
    return [{"label": label, "score": score} for label, score in zip("ab", scores)]


def ranked(**scores):
    return [{"label": label, "score": score} for label, score in scores.items()]


@pytest.mark.parametrize(
    ("expected", "got", "is_same"),
    [
        ({"label": "a", "score": 0.9}, {"label": "a", "score": 0.6}, True),
        ({"label": "a", "score": 0.51}, {"label": "b", "score": 0.51}, False),
        ({"label": "stars", "score": 4.5}, {"label": "stars", "score": 3.0}, False),
        ([{"entity": "PER", "score": 0.9}], [], False),
        ({"embedding": VECTOR}, {"embedding": VECTOR + 0.05}, True),
        ({"embedding": VECTOR}, {"embedding": VECTOR + 0.5}, False),
        ({"cat": 0.51, "dog": 0.49}, {"dog": 0.505, "cat": 0.495}, False),
        ({"cat": 0.52, "dog": 0.48}, {"dog": 0.49, "cat": 0.51}, True),
        (scored(0.9, 0.1), scored(0.1, 0.9), False),
        (scored(0.9, 0.1), scored(0.7, 0.3), True),
        (ranked(a=0.9, b=0.04, c=0.03), ranked(a=0.8, c=0.05, d=0.04), True),
        (ranked(a=0.5, b=0.3, c=0.1), ranked(a=0.5, c=0.3, b=0.1), False),
        (ranked(a=0.5, b=0.3), ranked(a=0.5, c=0.3), False),
        (ranked(a=0.41, b=0.4), ranked(b=0.41, a=0.4), False),
        (ranked(a=0.9) + ranked(a=0.6, b=0.6), ranked(a=0.9) + ranked(b=0.6, a=0.6), False),
        (ranked(a=0.5, b=0.5, c=0.9), ranked(b=0.5, a=0.5, c=0.9), False),
        ([0.49, 0.51], [0.51, 0.49], False),
        ([10.0, 20.0], [100.0, 200.0], False),
        ([0.0, 0.0], [0.0, 0.0], True),
        ([1.0, 2.0], [1.0, float("nan")], False),
        (5.0, 5.01, True),
        (5.0, 5.5, False),
        (5.0, None, False),
        (True, 1, False),
        ({"label": "a", "score": 0.9}, {"label": "a", "score": float("nan")}, False),
        ({"label": "a", "score": 0.9}, {"label": "a", "score": None}, False),
    ],
)
def test_what_agrees(expected, got, is_same):
    assert agree(expected, got) is is_same


@pytest.mark.parametrize(("misses", "count"), [(0, 10), (1, 653), (30, 5000)])
def test_the_bound_is_clopper_and_pearsons(misses, count):
    assert Agreement(misses, count).least == pytest.approx(
        beta.ppf(0.05, count - misses, misses + 1)
    )


def test_the_edges_of_the_default_share():
    fewest = items_to_show(0.995)
    assert Agreement(0, fewest - 1).least < 0.995 <= Agreement(0, fewest).least
    assert Agreement(1, 200).reaches(0.995)
    assert not Agreement(1, 199).reaches(0.995)


def test_where_the_label_never_varies_the_score_is_the_answer():
    low, high = ({"label": "LABEL_0", "score": score} for score in (0.02, 0.98))
    assert Agreement.between([low, high], [high, high]).misses == 1
    assert Agreement.between([[low], [high]], [[high], [high]]).misses == 1
    assert Agreement.between([{"best": low}], [{"best": high}]).misses == 1


def test_the_best_of_several_shows_less_than_one_alone():
    assert Agreement(0, 600).least_among(4) < 0.995 < Agreement(0, 600).least
