"""Images are decoded and resized on a thread, with no change to their pixels."""

import threading
from pathlib import Path

import pytest

from support.engines import run
from support.huggingface_models import opened, picture, vision_model
from support.servers import wait_for
from surehand import ImageClassifier
from surehand.core.engine.loading import Loader, ModelSpec
from surehand.core.engine.scheduler import Job
from surehand.core.errors import CallerLeft
from surehand.core.model_config import ModelConfig
from surehand.models.huggingface import image_prefetching

IMAGES = [picture(width) for width in range(20, 32)]


class Echo(ImageClassifier):
    """Answers with the pixels."""

    examples = ()

    def predict(self, batch):
        return [each["pixel_values"].tolist() for each in batch]

    def postprocess(self, pixels):
        return pixels


class OwnPreprocess(Echo):
    def preprocess(self, image: bytes):
        return super().preprocess(image)


class OwnProcessor(Echo):
    def load(self, model_dir, device):
        model, processor = super().load(model_dir, device), self.processor
        self.processor = lambda **keywords: processor(**keywords)
        return model


@pytest.fixture(scope="module")
def folder():
    return Path(vision_model("ViTForImageClassification"))


def engine_of(handler, folder):
    config = ModelConfig({"device": "cpu", "max_batch_size": 4})
    return Loader(ModelSpec(lambda: handler, folder, config)).engine()


@pytest.fixture
def engine(folder):
    return engine_of(Echo, folder)


@pytest.fixture
def threads(monkeypatch):
    """The thread on which each image was decoded."""
    threads, read = [], image_prefetching.read_rgb_image

    def record(image):
        threads.append(threading.current_thread())
        return read(image)

    monkeypatch.setattr(image_prefetching, "read_rgb_image", record)
    return threads


def finish_prefetching(engine):
    engine.handler._PrefetchingImageModel__images._thread.submit(int).result()


def test_one_window_is_processed_while_the_last_one_runs(engine, threads):
    seen, predict = [], engine.handler.predict

    def waiting(batch):
        finish_prefetching(engine)
        seen.append(len(threads))
        return predict(batch)

    engine.handler.predict = waiting
    (answers,) = run(engine, IMAGES)
    own = (engine.handler.processor(opened(each), return_tensors="pt") for each in IMAGES)
    assert answers == [each["pixel_values"].tolist() for each in own]
    assert seen == [8, 12, 12]
    assert threading.current_thread() not in threads[4:]


def test_a_bad_image_fails_only_itself(engine):
    items = [*IMAGES[:5], b"no image", IMAGES[0], IMAGES[0]]
    answers, others = run(engine, Job(items, fails_items=True), IMAGES[:2])
    assert answers.pop(5).status == 400
    assert [answers, others] == run(engine, [*IMAGES[:5], IMAGES[0], IMAGES[0]], IMAGES[:2])


@pytest.mark.parametrize("handler", [OwnPreprocess, OwnProcessor])
def test_a_users_code_stays_on_the_engines_thread(handler, folder, threads):
    engine = engine_of(handler, folder)
    run(engine, IMAGES)
    assert threads == [threading.current_thread()] * len(IMAGES)
    assert engine.handler._PrefetchingImageModel__images is None


def test_the_thread_stops_when_its_results_take_too_much_memory(engine, threads, monkeypatch):
    monkeypatch.setattr(image_prefetching, "_MAX_BYTES", 1)
    job = Job(IMAGES[:8])
    engine.submit(job)
    engine.step()
    finish_prefetching(engine)
    assert len(threads) == 5
    engine.step()
    assert [job.answers] == run(engine, IMAGES[:8])


def test_the_images_of_a_caller_who_has_left_are_dropped(engine, threads):
    run(engine, IMAGES[:1])
    prefetcher, gate = engine.handler._PrefetchingImageModel__images, threading.Event()
    prefetcher._thread.submit(gate.wait, 10)
    engine.submit(job := Job(IMAGES))
    engine.step()
    engine.cancel(job, CallerLeft())
    wait_for(lambda: not prefetcher._tasks, "the tasks to be freed", 5)
    gate.set()
    finish_prefetching(engine)
    assert len(threads) == 1 + 4
