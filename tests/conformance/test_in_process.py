"""Each case's folder, opened as `surehand serve` opens it and called through the engine."""

import json
import re
from pathlib import Path
from tempfile import mkdtemp

import pytest
from jsonschema import validate

from conformance.case import SavedModel
from conformance.cases import CASES, HERE
from conformance.damage import damages, replaced
from support.huggingface_models import close_to
from support.servers import REPO
from surehand.core.engine.model_info import model_info_of
from surehand.core.protocol.messages import dump_json
from surehand.core.schema.answers import to_jsonable
from surehand.models.catalog import CATALOG
from surehand.repository.sources import open_source
from surehand.testing import Client, RequestError, SetupError


def load(folder, scratch):
    source = open_source(str(folder), None, None, [], Path(mkdtemp(dir=scratch)))
    return Client(source.handler(), source.model_dir, device="cpu")


@pytest.fixture(scope="module", params=HERE)
def model(request, tmp_path_factory):
    return SavedModel(CASES[request.param], tmp_path_factory.mktemp(request.param))


@pytest.fixture(scope="module")
def client(model, tmp_path_factory):
    return load(model.folder, tmp_path_factory.mktemp("scratch"))


def test_every_handler_in_the_catalog_has_a_case_that_is_packed():
    covered = {case.handler for case in CASES.values() if case.is_packed}
    assert covered == {entry.class_name for entry in CATALOG}


def test_make_runs_every_environment_that_a_case_names():
    (listed,) = re.findall(r"(?m)^CONFORMANCE := (.*)", (REPO / "Makefile").read_text())
    assert {"", *listed.split()} == {case.environment for case in CASES.values()}


def test_the_folder_gets_its_handler(model, client):
    assert type(client.handler).__name__ == model.case.handler


def test_an_item_alone_gets_the_librarys_answer(model, client):
    assert [model.ask(client, [item])[0] for item in model.case.items] == close_to(model.answers)


def test_items_in_a_mixed_chunk_get_the_librarys_answers(model, client):
    items, answers = list(model.case.items), model.answers
    assert model.ask(client, items + items[::-1]) == close_to(answers + answers[::-1])


def test_items_parameters_and_answers_fit_the_published_schema(model, client):
    schema = model_info_of(client._engine).schema
    items, parameters = list(model.case.items), dict(model.case.parameters)
    for item in [*json.loads(dump_json(to_jsonable(items))), *schema.item.get("examples", [])]:
        validate(item, schema.item)
    validate(parameters, schema.parameters)
    for answer in client.predict(items, **parameters):
        validate(answer, schema.answer)
    assert schema.description
    assert schema.inputs
    assert schema.outputs or not client.handler.examples


@pytest.mark.parametrize("kind", ["overlong", "empty"])
def test_an_odd_item_gets_the_librarys_answer_or_a_400(model, client, kind):
    ordinary, expected = model.case.items[0], model.answers[0]
    for item in getattr(model.case, kind):
        try:
            answers = model.ask(client, [ordinary, item])
        except RequestError as error:
            if error.status != 400:
                raise
        else:
            assert answers == close_to([expected, model.library(item)])
        assert model.ask(client, [ordinary]) == close_to([expected])


@pytest.mark.slow
def test_damaged_weights_are_refused(model, tmp_path):
    served = []
    for description, file, content in damages(model.root, model.case.unused):
        with replaced(file, content):
            try:
                load(model.folder, tmp_path)
            except SetupError:
                continue
        served.append(f"{file.relative_to(model.root)} {description}")
    assert served == []
    # Nothing but the damage caused those refusals.
    assert model.ask(load(model.folder, tmp_path), model.case.items) == close_to(model.answers)
