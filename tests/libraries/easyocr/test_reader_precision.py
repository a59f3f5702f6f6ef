import pytest

from support.precisions import assert_serves_in
from surehand import EasyOCRReader
from surehand.testing import Client, SetupError


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_both_networks_compute_in_the_precision_that_is_set(weights_dir, precision):
    (lines,) = assert_serves_in(precision, EasyOCRReader, weights_dir)
    assert [line["text"] for line in lines] == ["Hello"]


def test_quantize_conflicts_with_a_precision(weights_dir):
    with pytest.raises(SetupError, match="quantize and the precision"):
        Client(EasyOCRReader, weights_dir, options={"quantize": True}, precision="float32")
