import logging

import pytest
import torch

from support.servers import at_once
from surehand import Handler
from surehand.core.devices.selection import choose_device, default_workers
from surehand.core.engine.loading import Loader, ModelSpec
from surehand.core.engine.model_info import model_info_of
from surehand.core.errors import SetupError
from surehand.core.model_config import ModelConfig
from surehand.testing import Client


@pytest.fixture
def gpus(monkeypatch):
    """Stands in for GPUs that are absent. Returns the list of devices made current."""

    def install(count):
        made_current = []
        monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(torch.cuda, "set_device", made_current.append)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
        return made_current

    return install


def test_workers_go_round_the_gpus_and_each_becomes_current(gpus):
    made_current = gpus(2)
    assert [choose_device("auto", slot) for slot in range(3)] == ["cuda:0", "cuda:1", "cuda:0"]
    assert made_current == [0, 1, 0]
    assert choose_device("cuda:0", 1) == "cuda:0"
    assert [default_workers(each) for each in ("auto", "cuda", "cuda:1", "cpu")] == [2, 2, 1, 1]


@pytest.mark.parametrize(
    ("count", "slot", "why"), [(0, 0, "CUDA|GPU"), (2, None, "gave this worker no GPU")]
)
def test_auto_falls_back_to_the_cpu_and_says_why(gpus, caplog, count, slot, why):
    gpus(count)
    with caplog.at_level(logging.INFO, "surehand"):
        assert choose_device("auto", slot) == "cpu"
    assert any(word in caplog.text for word in why.split("|"))


@pytest.mark.parametrize(
    ("count", "wanted"), [(0, "cuda"), (0, "cuda:0"), (2, "cuda:2"), (2, "mps")]
)
def test_asking_for_an_absent_gpu_is_an_error(gpus, count, wanted):
    gpus(count)
    with pytest.raises(SetupError, match=f"device is {wanted}, but"):
        choose_device(wanted, 0)


@pytest.mark.parametrize(
    ("ids", "wanted", "device", "workers"),
    [((3, 2), "auto", "cuda:2", 2), ((3, 4), "auto", "cuda:1", 4), ((3, 2), "cuda:0", "cuda:0", 1)],
)
def test_device_ids_yield_to_a_named_gpu_and_are_dropped_if_one_is_absent(
    gpus, tmp_path, caplog, ids, wanted, device, workers
):
    gpus(4)
    echo = type("Echo", (Handler,), {"predict": lambda _, items: items})
    spec = ModelSpec(lambda: echo, tmp_path, ModelConfig({"device": wanted}), device_ids=ids)
    info = model_info_of(Loader(spec, slot=1).engine())
    assert (info.device, info.workers) == (device, workers)
    assert ("there is no cuda:4" in caplog.text) == (4 in ids)


def test_torchserves_gpu_id_picks_the_device(gpus, tmp_path):
    from ts.context import Context

    class Echo(Handler):
        def predict(self, items):
            return items

    gpus(4)
    handler = Echo()
    handler.initialize(Context("echo", str(tmp_path), {}, 1, 3, ""))
    assert handler.device == "cuda:3"


def test_the_device_is_current_on_every_thread_that_runs_the_model(gpus):
    made_current = gpus(2)
    client = Client(type("Echo", (Handler,), {"predict": lambda _, items: items}), device="cuda:1")
    made_current.clear()
    at_once(client.predict, [[1]])
    assert set(made_current) == {1}
