"""Running a function in another process."""

import multiprocessing
import pickle
import subprocess
import sys
import tempfile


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


def in_new_process(function, *arguments):
    """Returns the result of a module's function, from an interpreter that shares no state."""
    program = (
        "import pickle, sys; read = lambda: pickle.load(sys.stdin.buffer); sys.path = read();"
        "function, arguments = read();"
        "open(sys.argv[1], 'wb', 0).write(pickle.dumps(function(*arguments)))"
    )
    call = pickle.dumps(sys.path) + pickle.dumps((function, arguments))
    with tempfile.NamedTemporaryFile() as result:
        command = [sys.executable, "-c", program, result.name]
        subprocess.run(command, input=call, check=True, timeout=120)
        return pickle.load(result)
