import json
import subprocess
import sys
from typing import NamedTuple, Optional

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

from support.items import refusal
from support.servers import HOSTS, REPO, pack, serve
from surehand import TorchModule
from surehand.core.engine.discovery import HandlerFile
from surehand.models import catalog
from surehand.testing import Client, RequestError, SetupError

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")


class Tagger(nn.Module):
    """Two inputs and two outputs. Its mean would show any padding."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, 3)

    def forward(self, ids, weights):
        vectors = self.table(ids) + torch.arange(3, device=ids.device)
        return {"mean": vectors.mean(1) * weights, "largest": ids.max(1).values}


class Halves(NamedTuple):
    left: torch.Tensor
    right: torch.Tensor


class Split(nn.Module):
    def forward(self, x, shift: Optional[torch.Tensor] = None, at: int = 1):
        if shift is not None:
            x = x + shift
        return Halves(x[:, :at], x[:, at:])


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def seeded(build):
    torch.manual_seed(0)
    return build().eval()


TAGGER = seeded(Tagger)
DENSE = seeded(lambda: nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout()))
TAGGED = [
    {"ids": [1, 2, 3], "weights": [1.0, 2.0, 3.0]},
    {"ids": [9, 8, 7, 6, 5], "weights": [1, 1, 1]},
    {"ids": [4, 4, 0], "weights": [0.5, 0.5, -1.0]},
]
VECTORS = [[index, 0.5, -1.0] for index in range(7)]


def script(module, folder, name="model.pt"):
    torch.jit.script(module).save(folder / name)
    return folder


def trace(function, folder):
    torch.jit.trace(Apply(function), torch.ones(2, 3)).save(folder / "model.pt")
    return folder


def export(module, folder, *example, **how):
    torch.export.save(torch.export.export(module, example, **how), folder / "model.pt2")
    return folder


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    rows, length = Dim("rows"), Dim("length", max=16)
    example = (torch.ones(2, 4, dtype=torch.long), torch.ones(2, 3))
    shapes = ({0: rows, 1: length}, {0: rows})
    return {
        "scripted": script(TAGGER, tmp_path_factory.mktemp("scripted")),
        "exported": export(
            TAGGER, tmp_path_factory.mktemp("exported"), *example, dynamic_shapes=shapes
        ),
    }


@pytest.fixture(scope="module", params=["scripted", "exported"])
def tagger(request, folders):
    return Client(TorchModule, folders[request.param], options={"max_elements": 1000})


def assert_tagged_as_alone(answers):
    assert len(answers) == len(TAGGED)
    for item, answer in zip(TAGGED, answers):
        alone = TAGGER(torch.tensor([item["ids"]]), torch.tensor([item["weights"]]))
        assert answer["mean"] == pytest.approx(alone["mean"][0].tolist(), abs=1e-5)
        assert answer["largest"] == alone["largest"].item()


def dense_alone(vectors):
    return np.array(
        [DENSE(torch.tensor([each], dtype=torch.float))[0].tolist() for each in vectors]
    )


def test_rows_of_unlike_shapes_get_the_answers_that_they_get_alone(tagger):
    assert_tagged_as_alone(tagger.predict(TAGGED))


def test_rows_of_one_shape_share_a_call(tmp_path):
    client = Client(TorchModule, trace(lambda x: x[:, 0] * 0 + x.shape[0], tmp_path))
    assert client.predict([[1.0], [1.0, 2.0], [3.0]]) == [2, 1, 2]


@pytest.mark.parametrize(
    ("item", "reason"),
    [
        (None, "expected an array"),
        ("/etc/hostname", "expected an array"),
        ([1, 2, 3], '"weights" is missing'),
        ({"ids": [1], "weight": [1, 2, 3]}, 'Did you mean "weights"'),
        ({"ids": [], "weights": [1, 2, 3]}, "is empty"),
        ({"ids": [[1], [2, 3]], "weights": [1, 2, 3]}, "differ in length"),
        ({"ids": ["\ud800"], "weights": [1, 2, 3]}, ".ids[0]: expected a number"),
        ({"ids": [1] * 2000, "weights": [1, 2, 3]}, "max_elements is 1,000"),
        ({"ids": [1, 99], "weights": [1, 2, 3]}, "index out of range"),
        ({"ids": [1, 2], "weights": [1, 2]}, "[2]"),
        ({"ids": [1.5, 2], "weights": [1, 2, 3]}, "int64|float64"),
    ],
)
def test_a_bad_item_gets_a_400(tagger, item, reason):
    message = refusal(tagger, item)
    assert any(each in message for each in reason.split("|"))
    assert __file__ not in message


def test_an_exported_size_limit_gets_a_400(folders):
    client = Client(TorchModule, folders["exported"])
    assert "16" in refusal(client, {"ids": [1] * 17, "weights": [1, 2, 3]})
    assert "do not fit" in refusal(client, {"ids": [1, 2], "weights": [1e300, 2, 3]})


@pytest.mark.parametrize("text", ["CUDA error: launch failure", "CUDA out of memory"])
def test_a_fault_of_the_device_is_not_blamed_on_the_caller(folders, text):
    def fail(**_):
        raise RuntimeError(text)

    client = Client(TorchModule, folders["scripted"])
    client.handler.model = fail
    with pytest.raises(RequestError) as caught:
        client.predict(TAGGED[:1])
    assert caught.value.status == 500


@pytest.mark.parametrize(
    ("size", "batch"), [(1, None), (3, None), (3, Dim("rows", min=3, max=4)), (3, Dim.AUTO)]
)
def test_any_number_of_items_fits_the_exported_batch_size(tmp_path, size, batch):
    export(DENSE, tmp_path, torch.ones(size, 3), dynamic_shapes=batch and ({0: batch},))
    client = Client(TorchModule, tmp_path)
    assert client.handler.examples == [{"input": [1, 1, 1]}]
    for vectors in (VECTORS[:1], VECTORS):
        np.testing.assert_allclose(client.predict(vectors), dense_alone(vectors), atol=1e-5)


def test_exported_keywords_nested_inputs_and_constants(tmp_path):
    class Nested(nn.Module):
        def forward(self, parts, times, *, shift):
            return (parts["a"] - parts["b"]) * times + shift, [parts["a"]]

    a, b, shift = (torch.ones(1, 1, dtype=torch.bfloat16) for _ in range(3))
    export(Nested(), tmp_path, {"a": a, "b": b}, 2, kwargs={"shift": shift})
    answers = Client(TorchModule, tmp_path).predict([{"shift": [1], "parts_b": 3, "parts_a": 5}])
    assert answers == [{"output_0": [5], "output_1_0": [5]}]


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_module_saved_in_training_mode_never_mixes_rows(tmp_path):
    training = nn.Sequential(nn.BatchNorm1d(3))
    answers = Client(TorchModule, script(training, tmp_path)).predict(VECTORS)
    np.testing.assert_allclose(answers, VECTORS, atol=1e-3)
    export(training, tmp_path, torch.ones(2, 3))
    trace(training, tmp_path)
    for file in ("model.pt2", "model.pt"):
        with pytest.raises(SetupError, match="training mode"):
            Client(TorchModule, tmp_path, options={"file": file})


def test_whole_numbers_suit_a_module_that_takes_floats(tmp_path):
    answers = Client(TorchModule, script(DENSE, tmp_path)).predict([[1, 2, 3]])
    np.testing.assert_allclose(answers, dense_alone([[1, 2, 3]]), atol=1e-5)


def test_whole_numbers_suit_an_operator_that_has_no_integer_form(tmp_path):
    client = Client(TorchModule, trace(lambda x: x.softmax(1), tmp_path))
    assert client.predict([[1, 1]]) == [[0.5, 0.5]]


def test_datatypes_declare_what_torchscript_does_not_record(tmp_path):
    script(Split(), tmp_path)
    client = Client(TorchModule, tmp_path, options={"datatypes": {"x": "UINT8"}})
    assert "uint8" in refusal(client, [1, 256])
    for datatypes in ({"x": "FLOAT"}, {"y": "FP32"}):
        with pytest.raises(SetupError, match="datatypes has an unknown"):
            Client(TorchModule, tmp_path, options={"datatypes": datatypes})


def test_optional_inputs_and_named_outputs(tmp_path):
    client = Client(TorchModule, script(Split(), tmp_path))
    assert client.predict([[1, 2, 3], {"x": [1, 2, 3], "shift": [1, 1, 1]}]) == [
        {"left": [1], "right": [2, 3]},
        {"left": [2], "right": [3, 4]},
    ]


def test_a_squeezed_batch_of_one(tmp_path):
    client = Client(TorchModule, trace(lambda x: x.sum(1, keepdim=True).squeeze(), tmp_path))
    assert client.predict([[1, 2, 3]]) == client.predict([[1, 2, 3], [0, 0, 0]])[:1] == [6]


def test_an_output_without_rows_is_the_models_fault(tmp_path):
    client = Client(TorchModule, trace(lambda x: x.sum(0), tmp_path))
    with pytest.raises(RequestError, match="first dimension") as caught:
        client.predict(VECTORS)
    assert caught.value.status == 500


def test_an_exported_graph_moves_with_its_weights(folders):
    from surehand.models.torch_model import _ExportedProgram

    program = _ExportedProgram(folders["exported"] / "model.pt2", "meta")
    tensors = {name: torch.tensor([row], device="meta") for name, row in TAGGED[0].items()}
    assert program.call(program.module, tensors)["mean"].is_meta


def test_a_folder_is_recognised_by_what_its_files_hold(folders, tmp_path):
    for folder in folders.values():
        assert catalog.choose(folder, "it").class_name == "TorchModule"
    torch.save(DENSE.state_dict(), tmp_path / "weights.pt")
    (tmp_path / "notes.ts").write_text("not a zip file")
    assert catalog.recognise_torch(tmp_path) is None
    with pytest.raises(SetupError, match="holds no file saved by"):
        Client(TorchModule, tmp_path)


def test_recognising_imports_no_library(folders):
    code = (
        "import pathlib, sys; from surehand.models import catalog;"
        "catalog.choose(pathlib.Path(sys.argv[1]), 'it');"
        "print(sorted({'numpy', 'torch', 'PIL'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, folders["exported"]]) == b"[]\n"


def test_one_of_several_files_must_be_named(tmp_path):
    script(Split(), script(DENSE, tmp_path, "dense.pt"), "split.pt")
    with pytest.raises(SetupError, match=r"dense\.pt, split\.pt"):
        Client(TorchModule, tmp_path)
    with pytest.raises(SetupError, match=r'Did you mean "split\.pt"'):
        Client(TorchModule, tmp_path, options={"file": "split"})
    client = Client(TorchModule, tmp_path, options={"file": "split.pt"})
    assert client.predict([[1, 2]]) == [{"left": [1], "right": [2]}]


def test_the_handler_to_copy(tmp_path):
    (tmp_path / "labels.txt").write_text("a\nb\nc\nd\n")
    client = Client(HandlerFile(REPO / "handlers/torch_module.py")(), script(DENSE, tmp_path))
    scores = torch.tensor(dense_alone(VECTORS[:1])[0]).softmax(0)
    best = {"label": "abcd"[scores.argmax()], "score": pytest.approx(scores.max().item())}
    assert client.predict(VECTORS[:1]) == [best]


@pytest.fixture(scope="class", params=HOSTS)
def server(request, folders):
    with serve(folders["scripted"], host=request.param) as server:
        yield server


class TestOnRealServers:
    IDS = np.array([[1, 2, 3], [9, 0, 4]], "<i4")
    WEIGHTS = np.array([[1, 2, 3], [0.5, 0.25, -1]], "<f4")

    def inputs(self, payload):
        given = (("ids", "INT32", self.IDS), ("weights", "FP32", self.WEIGHTS))
        return [
            {"name": name, "datatype": datatype, "shape": array.shape, **payload(array)}
            for name, datatype, array in given
        ]

    def assert_outputs(self, outputs, mean, largest):
        described = [(each["name"], each["datatype"], each["shape"]) for each in outputs]
        assert described == [("mean", "FP32", [2, 3]), ("largest", "INT32", [2])]
        expected = TAGGER(torch.tensor(self.IDS), torch.tensor(self.WEIGHTS))["mean"]
        assert list(mean) == pytest.approx(expected.flatten().tolist(), abs=1e-5)
        assert list(largest) == [3, 9]

    def test_v1(self, server):
        assert_tagged_as_alone(server.predict(TAGGED))
        assert server.v1([{"ids": [99], "weights": [1, 2, 3]}]).status_code == 400

    def test_v2_json(self, server):
        inputs = self.inputs(lambda array: {"data": array.tolist()})
        outputs = server.post("/v2/models/{}/infer", json={"inputs": inputs}).json()["outputs"]
        self.assert_outputs(outputs, *(each["data"] for each in outputs))

    def test_v2_binary(self, server):
        inputs = self.inputs(lambda array: {"parameters": {"binary_data_size": array.nbytes}})
        head = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
        length = "Inference-Header-Content-Length"
        response = server.post(
            "/v2/models/{}/infer",
            content=head + self.IDS.tobytes() + self.WEIGHTS.tobytes(),
            headers={length: str(len(head)), "content-type": "application/octet-stream"},
        )
        end = int(response.headers[length])
        mean = np.frombuffer(response.content, "<f4", 6, end)
        largest = np.frombuffer(response.content, "<i4", offset=end + mean.nbytes)
        self.assert_outputs(json.loads(response.content[:end])["outputs"], mean, largest)


@pytest.mark.slow
def test_an_exported_module_packs_and_serves(folders, tmp_path):
    with serve(pack(folders["exported"], tmp_path), host="torchserve") as server:
        assert_tagged_as_alone(server.predict(TAGGED))


def test_bare_numbers_never_become_one_vector(tmp_path):
    assert Client(TorchModule, script(nn.Softmax(-1), tmp_path)).predict([1.0, 2.0]) == [1, 1]
    client = Client(TorchModule, script(nn.Linear(3, 3), tmp_path))
    with pytest.raises(RequestError, match=r"one vector is \[\[1, 2, 3\]\]"):
        client.predict([1, 2, 3])


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.tensor(0.5))

    def forward(self, x):
        return x - self.mean.type_as(x)


def test_1_and_1_point_0_get_one_answer(tmp_path):
    assert Client(TorchModule, script(Centred(), tmp_path)).predict([[1], [1.0]]) == [[0.5]] * 2


@pytest.mark.filterwarnings("ignore")
def test_a_module_recorded_with_dropout_on_is_refused(tmp_path):
    export(nn.Dropout(), tmp_path, torch.ones(2, 3))
    trace(nn.Dropout(), tmp_path)
    for file in ("model.pt", "model.pt2"):
        with pytest.raises(SetupError, match="training mode"):
            Client(TorchModule, tmp_path, options={"file": file})


@pytest.mark.filterwarnings("ignore")
def test_a_recurrent_layer_recorded_with_dropout_on_is_refused(tmp_path):
    layer, example = nn.GRU(3, 3, 2, dropout=0.5, batch_first=True), torch.ones(2, 4, 3)
    torch.jit.trace(layer, example).save(tmp_path / "model.pt")
    with pytest.raises(SetupError, match="training mode"):
        Client(TorchModule, tmp_path)
    torch.jit.trace(nn.GRU(3, 3, 2), example).save(tmp_path / "model.pt")
    assert Client(TorchModule, tmp_path).handler.model


@pytest.mark.parametrize("kind", ["scripted", "exported"])
def test_damaged_weights_are_refused(folders, tmp_path, kind):
    (path,) = folders[kind].iterdir()
    weights = TAGGER.table.weight.detach().numpy().tobytes()
    (tmp_path / path.name).write_bytes(path.read_bytes().replace(weights, bytes(len(weights))))
    with pytest.raises(SetupError, match=f"{path.name} is damaged"):
        Client(TorchModule, tmp_path)


def test_rows_along_the_second_dimension_are_never_split_along_the_first(tmp_path):
    client = Client(TorchModule, trace(lambda x: x.T, tmp_path))
    with pytest.raises(RequestError, match="first dimension must count the rows"):
        client.predict(VECTORS[:3])


def test_trust_remote_code_is_accepted(folders):
    client = Client(TorchModule, folders["scripted"], options={"trust_remote_code": True})
    assert_tagged_as_alone(client.predict(TAGGED))


def test_the_guides_recipe_for_a_state_dict(tmp_path):
    guide = (REPO / "docs/guides/other-libraries.md").read_text().partition("## A state_dict")[2]
    (tmp_path / "recipe.py").write_text(guide.partition("```python\n")[2].partition("```")[0])
    handler = HandlerFile(tmp_path / "recipe.py")()
    network = seeded(sys.modules[handler.__module__].Network)
    torch.save(network.state_dict(), tmp_path / "weights.pt")
    expected = network(torch.tensor(VECTORS)).tolist()
    client = Client(handler, tmp_path)
    np.testing.assert_allclose(client.predict(VECTORS), expected, atol=1e-6)
    assert "expected a list of 3" in refusal(client, [1, 2])
    torch.save(dict(list(network.state_dict().items())[1:]), tmp_path / "weights.pt")
    with pytest.raises(SetupError, match="Missing key"):
        Client(handler, tmp_path)
