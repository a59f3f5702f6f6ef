"""A base class for image models, whose next items are decoded and resized while the model runs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any
from weakref import WeakValueDictionary, ref

from surehand.core.engine.prefetch import prefetch, sorts_by_cost
from surehand.models.huggingface.image_inputs import is_librarys_processor, read_rgb_image
from surehand.models.huggingface.pretrained import Pretrained

Pixels = dict[str, Any]

# The thread leaves the rest of a window alone once its results take this many bytes, which
# happens only if the processor keeps large images large.
_MAX_BYTES = 2**28


class PrefetchingImageModel(Pretrained):
    """Gives each item to `self.processor`, on a thread if no user's code is involved."""

    processor: Any
    # The double underscores keep these names apart from those of users' subclasses.
    __images: _ImagePrefetcher | None = None

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        prefetch.register(cls, cls.__prefetch)
        # Resized images cost the same, so the first chunk need not wait for many to be sorted.
        sorts_by_cost.register(cls, lambda handler: not handler.__is_prefetched())

    def preprocess(self, image: bytes) -> Pixels:
        return (self.__images and self.__images.take(image)) or self.__process(image)

    def cost(self, item: Pixels) -> int:
        """Pixels, as the model sees them."""
        height, width = item["pixel_values"].shape[-2:]
        return int(height * width)

    def __process(self, image: bytes) -> Pixels:
        pixels = self.processor(images=read_rgb_image(image), return_tensors="pt")
        return dict(pixels.to(self.model.dtype))

    def __is_prefetched(self) -> bool:
        processor = getattr(self, "processor", None)
        return is_librarys_processor(processor) and not self._overrides("preprocess")

    def __prefetch(self, values: list[Any], parameters: Mapping[str, Any]) -> list[object]:
        if not self.__is_prefetched():
            return [None] * len(values)
        self.__images = self.__images or _ImagePrefetcher()
        return self.__images.prefetch(values, self.__process)


class _Task:
    future: Future[Pixels | None]

    def __init__(self, image: bytes) -> None:
        self.image = image  # While this is held, no other object can have its id.


class _ImagePrefetcher:
    """Processes images in order on one thread. A task is dropped once nothing refers to it."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "images")
        self._tasks: WeakValueDictionary[int, _Task] = WeakValueDictionary()

    def prefetch(self, images: list[bytes], process: Callable[[bytes], Pixels]) -> list[object]:
        room = _MAX_BYTES

        def run(wanted: ref[_Task]) -> Pixels | None:
            nonlocal room
            if room <= 0 or not (task := wanted()):
                return None
            try:
                pixels = process(task.image)
                room -= sum(each.nbytes for each in pixels.values())
            except Exception:
                return None  # `preprocess` then meets the error itself, and fails only that item.
            return pixels

        def start(image: bytes) -> _Task | None:
            if id(image) in self._tasks:
                return None
            task = self._tasks[id(image)] = _Task(image)
            task.future = self._thread.submit(run, ref(task))
            return task

        return list(map(start, images))

    def take(self, image: bytes) -> Pixels | None:
        """Return None for an image that the caller must process itself."""
        task = self._tasks.pop(id(image), None)
        # A task that the thread has not started may be behind those of a large request.
        return task.future.result() if task and not task.future.cancel() else None
