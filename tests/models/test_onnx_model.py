import sys

import numpy as np
import onnxruntime
import pytest
from onnxruntime.quantization import quantize_dynamic

from support.servers import REPO
from support.tabular_models import ROWS, onnx_answers, onnx_model, save_graph
from surehand import OnnxModel
from surehand.core.engine import loading
from surehand.core.engine.discovery import HandlerFile
from surehand.testing import Client, RequestError, SetupError


def client_for(folder, graph, weights=None, **options):
    return Client(OnnxModel, save_graph(folder, graph, weights), options=options)


def calls_of(client, items):
    """Return the number of rows in each call of onnxruntime."""
    session, sizes = client.handler.model, []
    run = session.run

    def counted(names, feed, options):
        sizes.append(len(next(iter(feed.values()))))
        return run(names, feed, options)

    session.run = counted
    client.predict(items)
    return sizes


@pytest.mark.parametrize(("batch", "calls"), [("N", [4]), (1, [1] * 4), (3, [3, 3]), (8, [8])])
def test_any_number_of_items_fits_the_batch_dimension(tmp_path, batch, calls):
    client = Client(OnnxModel, onnx_model(tmp_path / "served", batch))
    expected = onnx_answers(onnx_model(tmp_path), ROWS)
    np.testing.assert_allclose(client.predict(ROWS), expected, atol=1e-6)
    assert calls_of(client, ROWS) == calls
    assert client.handler.examples


SEVERAL = """(int32[N, T] ids, float[N, 1] scale, string[N] note)
    => (float[N, 1] mean, string[N] echo) {
    f = Cast<to = 1>(ids) m = ReduceMean<axes = [1]>(f) mean = Mul(m, scale) echo = Identity(note)
}"""
GOOD = {"ids": [1, 3], "scale": 2, "note": "7"}


@pytest.fixture(scope="module")
def several(tmp_path_factory):
    return client_for(tmp_path_factory.mktemp("several"), SEVERAL)


def test_several_inputs_and_outputs_and_rows_of_unlike_shapes(several):
    items = [GOOD, {"note": "é\0", "scale": "0.5", "ids": [6]}, {**GOOD, "scale": [1]}]
    assert several.predict(items) == [
        {"mean": [4], "echo": "7"},
        {"mean": [3], "echo": "é\0"},
        {"mean": [2], "echo": "7"},
    ]


@pytest.mark.parametrize(
    ("item", "reason"),
    [
        ({**GOOD, "ids": [[1]]}, r'"ids" takes rows of shape \[any\], not \[1, 1\]'),
        ({**GOOD, "scale": [1, 2]}, r"shape \[1\], not \[2\]"),
        ({**GOOD, "ids": [1.5]}, '"ids" is int32, and some values do not fit'),
        ({**GOOD, "ids": [2**40]}, '"ids" is int32'),
        ({**GOOD, "ids": []}, '"ids" is empty'),
        ({**GOOD, "ids": ["a"]}, '"ids" takes int32, not text'),
        ({**GOOD, "note": 7}, '"note" takes text, not numbers'),
        ({**GOOD, "note": ["a", ["b"]]}, "differ in length"),
        ({**GOOD, "ids": [1, None]}, "null"),
        ({**GOOD, "scales": 1}, 'unknown input "scales"'),
        ([1, 2], '"scale" is missing'),
    ],
)
def test_a_bad_item_gets_a_400(several, item, reason):
    with pytest.raises(RequestError, match=reason) as caught:
        several.predict([GOOD, item])
    assert caught.value.status == 400


def test_the_models_own_refusal_is_a_400(tmp_path):
    graph = "(int64[N] i) => (float[N] y) { y = Gather(w, i) }"
    client = client_for(tmp_path, graph, {"w": np.float32([5, 6])})
    assert client.predict([1, 0]) == [6, 5]
    with pytest.raises(RequestError, match=r"refused .* out of data bounds") as caught:
        client.predict([9])
    assert caught.value.status == 400


def test_a_refusal_leaves_out_onnxruntimes_source(tmp_path):
    client = client_for(tmp_path, "(float[N, A] a, float[N, B] b) => (float[] y) { y = Add(a, b) }")
    with pytest.raises(RequestError, match=r"\[3\]: Attempting to broadcast"):
        client.predict([{"a": [1, 2], "b": [1, 2, 3]}])


@pytest.mark.parametrize(
    "body",
    [
        "m = ReduceMean<axes = [0]>(x) y = Sub(x, m)",
        "m = ReduceMax(x) y = Div(x, m)",
        "y = Softmax<axis = 0>(x)",
        "a = Constant<value_ints = [0]>() m = ReduceSum(x, a) y = Add(x, m)",
        "t = Transpose(x) g = MatMul(x, t) y = MatMul(g, x)",
    ],
)
def test_items_never_change_each_others_answers(tmp_path, body):
    client = client_for(tmp_path, f"(float[N, 3] x) => (float[N, 3] y) {{ {body} }}")
    np.testing.assert_allclose(client.predict(ROWS), onnx_answers(tmp_path, ROWS), atol=1e-6)


def test_a_dynamically_quantised_model_shares_calls_only_if_told_to(tmp_path):
    quantize_dynamic(onnx_model(tmp_path / "plain") / "model.onnx", tmp_path / "model.onnx")
    rows = [[0.1, 0.2, 0.3], [900.0, 0.0, 0.0]]
    assert Client(OnnxModel, tmp_path).predict(rows) == onnx_answers(tmp_path, rows)
    shared = Client(OnnxModel, tmp_path, options={"independent_rows": True})
    assert shared.predict(rows) != onnx_answers(tmp_path, rows)


def test_sharing_calls_can_be_turned_off(tmp_path):
    client = Client(OnnxModel, onnx_model(tmp_path), options={"independent_rows": False})
    assert calls_of(client, ROWS) == [1] * 4


@pytest.mark.parametrize("options", [{}, {"independent_rows": True}])
@pytest.mark.parametrize(
    ("shape", "body"),
    [
        ("[3, N]", "y = Transpose(x)"),
        ("[3]", "y = ReduceSum<keepdims = 0>(x, zero)"),
        ("", "y = ReduceMax<keepdims = 0>(x)"),
    ],
)
def test_an_output_without_rows_is_never_split(tmp_path, shape, body, options):
    graph = f"(float[N, 3] x) => (float{shape} y) {{ {body} }}"
    client = client_for(tmp_path, graph, {"zero": np.int64([0])}, **options)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    alone = [session.run(None, {"x": np.float32([row])})[0].tolist() for row in ROWS[:3]]
    assert client.predict(ROWS[:3]) == alone


def test_a_list_of_detections_keeps_its_shape_when_there_is_one(tmp_path):
    graph = "(float[1, 3] x) => (int64[K, 2] y) { r = Relu(x) n = NonZero(r) y = Transpose(n) }"
    answers = client_for(tmp_path, graph).predict([[0, 1, 0], [1, 0, 1], [0, 0, 0]])
    assert answers == [[[0, 1]], [[0, 0], [0, 2]], []]


@pytest.mark.parametrize(
    ("graph", "item", "answer"),
    [
        ("(float[3] x) => (float[3] y) { y = Neg(x) }", [1, 2, 3], [-1, -2, -3]),
        ("(float x) => (float y) { y = Neg(x) }", 2, -2),
        ("(float[] x) => (float[] y) { y = Neg(x) }", [[1], [2]], [[-1], [-2]]),
        (
            "(float[2, 1] x) => (float[2, 1] y) { y = Softmax<axis = 0>(x) }",
            [[1], [1]],
            [[0.5]] * 2,
        ),
        ("(float[N] x, float k) => (float[N] y) { y = Mul(x, k) }", {"x": [1, 2], "k": 3}, [3, 6]),
    ],
)
def test_without_a_batch_dimension_an_item_is_a_whole_tensor(tmp_path, graph, item, answer):
    assert client_for(tmp_path, graph).predict([item, item]) == [answer, answer]


def test_an_option_says_whether_the_first_dimension_is_the_batch(tmp_path):
    graph = "(float[{0}, 1] x) => (float[{0}, 1] y) {{ y = Softmax<axis = 0>(x) }}"
    whole = client_for(tmp_path, graph.format("T"), batch_dimension=False)
    assert whole.predict([[[1], [1]]]) == [[[0.5], [0.5]]]
    rows = client_for(tmp_path, graph.format(2), batch_dimension=True)
    assert rows.predict([[1], [9]]) == [[0.5], [0.5]]


def test_external_data_is_loaded_and_must_be_whole(tmp_path):
    onnx_model(tmp_path, save_as_external_data=True, location="model.data", size_threshold=0)
    np.testing.assert_allclose(
        Client(OnnxModel, tmp_path).predict(ROWS), onnx_answers(tmp_path, ROWS), atol=1e-6
    )
    for damage in (lambda path: path.write_bytes(b"1234"), lambda path: path.unlink()):
        damage(tmp_path / "model.data")
        with pytest.raises(SetupError, match=r"cannot load model\.onnx.*external data"):
            Client(OnnxModel, tmp_path)


def test_external_data_behind_links_as_in_the_hubs_cache(tmp_path):
    saved = onnx_model(tmp_path, save_as_external_data=True, location="w.data", size_threshold=0)
    expected, snapshot = onnx_answers(saved, ROWS), tmp_path / "snapshot"
    snapshot.mkdir()
    (tmp_path / "blobs").mkdir()
    for index, name in enumerate(["model.onnx", "w.data"]):
        (snapshot / name).symlink_to((saved / name).rename(tmp_path / "blobs" / str(index)))
    np.testing.assert_allclose(Client(OnnxModel, snapshot).predict(ROWS), expected, atol=1e-6)


@pytest.mark.parametrize("kept", [0, 0.5, 0.95])
def test_a_cut_file_is_refused(tmp_path, kept):
    path = onnx_model(tmp_path) / "model.onnx"
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    with pytest.raises(SetupError, match=r"cannot load model\.onnx"):
        Client(OnnxModel, tmp_path)


def test_an_input_that_is_no_tensor_is_refused(tmp_path):
    with pytest.raises(SetupError, match=r'"x" of model\.onnx is a seq'):
        client_for(tmp_path, "(seq(float[1]) x) => (int64 y) { y = SequenceLength(x) }")


def test_one_of_several_files_must_be_named(tmp_path):
    onnx_model(tmp_path / "onnx")
    save_graph(tmp_path / "onnx", "(float x) => (float y) { y = Neg(x) }", name="other.onnx")
    with pytest.raises(SetupError, match=r"several models: model\.onnx, other\.onnx"):
        Client(OnnxModel, tmp_path)
    assert Client(OnnxModel, tmp_path, options={"file": "other.onnx"}).predict([1]) == [-1]


def test_threads_follow_the_setting(tmp_path, monkeypatch):
    monkeypatch.setattr("os.environ", {})
    monkeypatch.delitem(sys.modules, "torch", raising=False)  # Leave its threads alone.
    session = Client(OnnxModel, onnx_model(tmp_path), threads=3).handler.model
    assert session.get_session_options().intra_op_num_threads == 3


@pytest.mark.skipif(onnxruntime.get_device() != "CPU", reason="needs the CPU build")
def test_a_gpu_that_onnxruntime_cannot_use_is_reported(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(loading, "choose_device", lambda *_: "cuda:0")
    with pytest.raises(SetupError, match=r"cannot use cuda:0.*onnxruntime-gpu"):
        Client(OnnxModel, onnx_model(tmp_path), device="cuda")
    assert Client(OnnxModel, tmp_path).handler.device == "cpu"
    assert "Using the CPU: onnxruntime cannot use cuda:0" in caplog.text


def test_the_handler_to_copy(tmp_path):
    handler = HandlerFile(REPO / "handlers/onnx_model.py")()
    client = Client(handler, onnx_model(tmp_path), options={"labels": ["no", "yes"]})
    scores = np.exp(onnx_answers(tmp_path, ROWS)[0])
    assert client.predict(ROWS[:1]) == [
        {"label": "yes", "score": pytest.approx(scores[1] / scores.sum())}
    ]


def test_a_sum_over_the_batch_that_random_rows_would_hide_runs_alone(tmp_path):
    text = """(int64[N, 1] x) => (int64[N, 1] y) {
        two = Constant<value = int64 {2}>() high = Div(x, two)
        total = ReduceSum(high, axes) y = Add(x, total)
    }"""
    client = Client(OnnxModel, save_graph(tmp_path, text, {"axes": np.array([0])}))
    assert client.predict([[4], [8]]) == [[6], [12]]
