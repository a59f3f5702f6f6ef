"""SimpleTransformers on TorchServe never answers above 8 inputs. Under surehand it does.

The wrapper forks a pool in `predict`. Once a tensor in the child has over 4,096 numbers (9 inputs
of 512 tokens), torch copies it with threads that did not survive the fork, and waits for ever.
"""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from scipy.special import softmax

from support.servers import (
    REPO,
    is_running,
    plain_archive,
    serve,
    stock_torchserve,
    wait_for,
)
from support.simple_models import classifier, one_thread, sentences

NEWS = REPO / "handlers" / "news.py"
RECORDS = [
    {"main": text, "categories": "business"} for text in sentences(*[3, 8, 20, 45, 700] * 200)
]
# With one thread nothing hangs, so the tests would pass without the fix.
TWO_THREADS = {"OMP_NUM_THREADS": "2", "MKL_NUM_THREADS": "2"}

STOCK_HANDLER = """
from ts.torch_handler.base_handler import BaseHandler

class Stock(BaseHandler):
    def initialize(self, context):
        from simpletransformers.classification import ClassificationModel
        folder = context.system_properties["model_dir"]
        self.model = ClassificationModel("roberta", folder, use_cuda=False)

    def handle(self, requests, context):
        labels, _ = self.model.predict([record["main"] for record in requests[0]["body"]])
        return [[str(label) for label in labels]]
"""
# surehand's fix sets torch to one thread in each forked child. This takes that away.
UNFIXED_HANDLER = """
import torch
from news import News

class Unfixed(News):
    def load(self, model_dir, device):
        torch.set_num_threads = lambda count: None
        return super().load(model_dir, device)
"""


@pytest.fixture(scope="module")
def model():
    return classifier("roberta", 3, max_seq_length=512)


@pytest.fixture(scope="module")
def expected(model):
    """What the wrapper answers outside any server."""
    with one_thread():
        labels, logits = model[0].predict([record["main"] for record in RECORDS])
    assert len(set(labels)) > 1
    return list(map(str, labels)), softmax(logits, -1).max(-1)


def post(server, count):
    return server.post("/predictions/{}", json=RECORDS[:count])


def answers(server, count):
    response = post(server, count)
    assert response.status_code == 200, response.text
    return response.json()


def serve_stock(source, model, tmp_path):
    (tmp_path / "stock.py").write_text(source)
    (tmp_path / "model-config.yaml").write_text("responseTimeout: 12\nminWorkers: 1\n")
    flags = ["--extra-files", model[1], "--config-file", tmp_path / "model-config.yaml"]
    store = plain_archive(tmp_path / "stock.py", tmp_path / "store", *flags).parent
    return stock_torchserve(store, "model", "load_models=all", env=TWO_THREADS)


@pytest.mark.slow
def test_the_stock_handler_answers_once_guarded(model, expected, tmp_path):
    decorated = "from surehand import guarded\n\n@guarded\nclass Stock"
    with serve_stock(STOCK_HANDLER.replace("class Stock", decorated), model, tmp_path) as server:
        for count in (1, 8, 9, 64):
            assert answers(server, count) == expected[0][:count]


@pytest.mark.slow
def test_a_stock_handler_hangs_at_nine_and_leaves_an_orphan(model, expected, tmp_path):
    with serve_stock(STOCK_HANDLER, model, tmp_path) as server:
        assert answers(server, 1) == expected[0][:1]
        assert answers(server, 8) == expected[0][:8]
        before = set(server.descendants())
        with ThreadPoolExecutor() as pool:
            hung = pool.submit(post, server, 9)
            forked = wait_for(lambda: forks(before), "the wrapper to fork")
            try:
                assert hung.result().status_code == 500
                timed_out = "Backend worker did not respond in given time"
                server.wait_for(lambda: timed_out in server.log, "TorchServe to give up")
                assert all(map(is_running, forked))
            finally:
                for orphan in filter(is_running, forked):
                    orphan.kill()


def forks(processes):
    workers = [each for each in processes if "model_service_worker" in " ".join(each.cmdline())]
    return [child for worker in workers for child in worker.children()]


@pytest.mark.slow
def test_without_the_fix_surehand_hangs_too(model, expected, tmp_path):
    shutil.copy(NEWS, tmp_path)
    (tmp_path / "unfixed.py").write_text(UNFIXED_HANDLER)
    flags = ["--model-dir", model[1], "--set", "chunk_timeout=8"]
    with serve(tmp_path / "unfixed.py", *flags, env=TWO_THREADS) as server:
        assert answers(server, 8) == expected[0][:8]
        # The chunk hangs, and its items then run again one at a time.
        assert answers(server, 9) == expected[0][:9]
        assert server.metric("restarts_total", cause="hang") == 1


@pytest.mark.parametrize("host", ["torchserve", pytest.param("kserve", marks=pytest.mark.slow)])
def test_a_handler_that_calls_the_wrapper_answers(model, expected, host):
    with serve(NEWS, "--model-dir", model[1], host=host, env=TWO_THREADS) as server:
        for count in (1, 8, 9, 1000):
            assert answers(server, count) == expected[0][:count]


@pytest.mark.slow
@pytest.mark.parametrize("host", ["torchserve", "kserve"])
def test_the_folder_alone_answers(model, expected, host):
    labels, scores = expected
    with serve(model[1], host=host, env=TWO_THREADS) as server:
        for count in (1, 8, 9, 1000):
            given = answers(server, count)
            assert [each["label"] for each in given] == labels[:count]
            assert [each["score"] for each in given] == pytest.approx(scores[:count], abs=1e-4)
