"""The tasks for which other servers' clients have routes, and how a handler says it does one."""

from __future__ import annotations

from collections.abc import Iterable
from functools import singledispatch
from typing import Any, Callable, Literal, TypeVar, get_args
from weakref import WeakKeyDictionary

from surehand.core.errors import SetupError, quote

Task = Literal["chat", "completions", "embeddings", "rerank", "transcriptions"]
_Class = TypeVar("_Class", bound=type)

# Every plain attribute name on a handler belongs to its author, so these are kept elsewhere.
_DECLARED: WeakKeyDictionary[type, frozenset[str]] = WeakKeyDictionary()


def serves(*tasks: Task) -> Callable[[_Class], _Class]:
    """Put a handler class on the built-in server's OpenAI or rerank routes for these tasks.

    A subclass inherits the tasks, unless it names its own. `@serves()` names none.
    """
    for task in tasks:
        if callable(task):
            raise SetupError('serves needs the names of tasks, as in @serves("chat").')
        if task not in get_args(Task):
            tasks_known = ", ".join(get_args(Task))
            raise SetupError(f"serves: no task {quote(task)}. The tasks are: {tasks_known}.")

    def declare(cls: _Class) -> _Class:
        if not isinstance(cls, type):
            raise SetupError(
                "@serves does not apply to a method. Put it above the handler's class."
            )
        _DECLARED[cls] = frozenset(tasks)
        return cls

    return declare


@singledispatch
def unfit_tasks(handler: Any) -> Iterable[Task]:
    """Return the tasks of a ready-made handler that its loaded model cannot do.

    A subclass that names its own tasks keeps them.
    """
    return ()


def tasks_of(handler: Any) -> frozenset[str]:
    """Return the tasks of a loaded handler."""
    tasks, is_ready_made = declared_tasks(type(handler))
    return tasks.difference(unfit_tasks(handler) if is_ready_made else ())


def declared_tasks(cls: type) -> tuple[frozenset[str], bool]:
    """Return the tasks that a class names or inherits, and whether a ready-made one named them."""
    declarer = next((each for each in cls.__mro__ if each in _DECLARED), None)
    if declarer is None:
        return frozenset(), False
    return _DECLARED[declarer], declarer.__module__.startswith("surehand.")
