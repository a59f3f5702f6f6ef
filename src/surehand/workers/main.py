"""The program that a worker process runs.

It is started by its path. With `python -m`, files in the current folder, such as an archive's own
copy of surehand, would shadow the installed packages.
"""

import sys
from pathlib import Path

if __name__ == "__main__":
    # Python puts a script's folder first on the path, where it would shadow a handler's modules.
    sys.path[:] = [each for each in sys.path if each != str(Path(__file__).resolve().parent)]

    from surehand.workers.loop import run_process

    run_process()
