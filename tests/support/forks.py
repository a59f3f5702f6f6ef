"""Running a function in a forked child."""

import multiprocessing


def in_forked_child(function):
    """Returns the function's result or, if it raises, the error's type and text."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()

    def report():
        try:
            theirs.send(function())
        except Exception as error:
            theirs.send(f"{type(error).__name__}: {error}")

    child = context.Process(target=report)
    child.start()
    try:
        assert ours.poll(30), "the child hung"
        return ours.recv()
    finally:
        child.kill()
        child.join()
