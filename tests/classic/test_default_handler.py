"""Models that have no manifest, and take their handler from `default_service_handler`."""

import pytest

from classic.answers import assert_same
from classic.calls import as_json
from classic.stores import on_both
from support.projects import write_tree

SERVICE = """
from pathlib import Path
from beside import WORD

def handle(data, context):
    label = Path(context.system_properties["model_dir"], "label.txt").read_text()
    return data and [[WORD, label, context.model_name]]
"""


@pytest.mark.slow
def test_a_handler_outside_the_store_answers_for_folders_with_no_manifest(tmp_path):
    service = write_tree(tmp_path / "service", {"service.py": SERVICE, "beside.py": "WORD = 'own'"})
    # The handler's folder comes before the model's on the path.
    files = {"beside.py": "WORD = 'shadow'", "torch.py": "class Tensor: ..."}
    for name in ("first", "second"):
        write_tree(tmp_path / "model-store" / name, {**files, "label.txt": name})
    properties = (
        f"default_service_handler={service}/service.py:handle\n"
        "load_models=first,other=second\ndefault_workers_per_model=1\n"
    )
    with on_both(tmp_path, properties, last="other") as pair:
        for name in ("first", "other"):
            assert assert_same(pair, as_json(f"/predictions/{name}", 1)) == 200
        assert pair.surehand.post("/predictions/other").json() == ["own", "second", "other"]
