"""The tasks for which other servers' clients have routes, and how a handler says it does one."""

from __future__ import annotations

from collections.abc import Iterable
from functools import singledispatch
from typing import Any, Callable, Literal, TypeVar, get_args
from weakref import WeakKeyDictionary

from surehand.core.errors import SetupError, quote, suggest

Task = Literal["chat", "completions", "embeddings", "rerank", "transcriptions"]
_Class = TypeVar("_Class", bound=type)

# Every plain attribute name on a handler belongs to its author, so these are kept elsewhere.
_DECLARED: WeakKeyDictionary[type, frozenset[str]] = WeakKeyDictionary()


def serves(*tasks: Task) -> Callable[[_Class], _Class]:
    """Put a handler class on the built-in server's OpenAI or rerank routes for these tasks.

    A subclass inherits the tasks, unless it names its own. `@serves()` names none.
    """
    for task in tasks:
        if isinstance(task, type):
            raise SetupError('serves needs the names of tasks, as in @serves("chat").')
        if task not in get_args(Task):
            raise SetupError(f"serves: no task {quote(task)}. {suggest(str(task), get_args(Task))}")

    def declare(cls: _Class) -> _Class:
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
    declarer = next((cls for cls in type(handler).__mro__ if cls in _DECLARED), None)
    if declarer is None:
        return frozenset()
    is_ready_made = declarer.__module__.startswith("surehand.")
    return _DECLARED[declarer].difference(unfit_tasks(handler) if is_ready_made else ())
