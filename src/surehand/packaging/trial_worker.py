"""The process that tries an archive. It loads the model as TorchServe's worker would.

`trial` runs this file by its path, in the unpacked archive. It must not import surehand itself,
because the archive's own copy is the one under test.
"""

from __future__ import annotations

import importlib
import os
import sys
from pathlib import Path


def main() -> None:
    entry_module, config_file, model_name, result_file = sys.argv[1:]
    del sys.argv[1:]  # A handler may parse the command line.
    root = str(Path.cwd())
    sys.path[0] = root  # Python put this file's folder there, and the archive must come first.

    import yaml
    from ts.context import Context, RequestProcessor

    handle = importlib.import_module(entry_module).handle
    config = yaml.safe_load(Path(config_file).read_bytes())
    context = Context(model_name, root, {}, 1, 0, "", model_yaml_config=config)
    handle(None, context)
    context.request_processor = [RequestProcessor({"describe": "True"})]
    Path(result_file).write_bytes(handle([{}], context)[0])
    sys.stdout.flush()
    os._exit(0)  # A thread that the handler started must not keep the process alive.


if __name__ == "__main__":
    main()
