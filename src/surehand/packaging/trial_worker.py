"""The process that tries an archive. It loads the model as TorchServe's worker would.

`trial` runs this file by its path, in the unpacked archive. It must not import surehand itself,
because the archive's own copy is the one under test.
"""

from __future__ import annotations

import importlib
import json
import os
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

# These download a model that is not in their cache, and have no setting that stops them. The
# network itself stays open, because a handler may connect to a database.
_DOWNLOADERS = (
    *("torch.hub", "keras", "tf_keras", "tensorflow_hub", "easyocr", "nltk", "tiktoken"),
    *("whisper", "clip", "open_clip", "gensim.downloader", "ultralytics.utils.downloads"),
)


def watch(log_file: str) -> None:
    """Log the import path and then each file that Python opens, and stop models' downloads."""
    log = os.open(log_file, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    downloaders = tuple(f"{name}." for name in _DOWNLOADERS)

    def write(value: object) -> None:
        os.write(log, f"{json.dumps(value)}\n".encode())

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and not isinstance(arguments[0], int):
            with suppress(OSError):
                write([str(Path(os.fsdecode(arguments[0])).absolute()), arguments[2]])
        elif event == "socket.getaddrinfo":
            for frame, _ in traceback.walk_stack(sys._getframe()):
                module = frame.f_globals.get("__name__")
                if f"{module}.".startswith(downloaders):
                    raise ConnectionError(f"the trial is offline, so {module} cannot download")

    def stat(path: Any, **how: Any) -> os.stat_result:
        if "/models--" in str(path):
            write([str(path), os.O_WRONLY])  # It is only looked for, so it does not count as read.
        return real_stat(path, **how)

    # A search of Hugging Face's cache raises no audit event, and may not even fail: offline,
    # BertTokenizer.from_pretrained(ID) returns a tokenizer that knows no words.
    real_stat, os.stat = os.stat, stat
    for functions in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        functions.add(stat)
    write(sys.path[1:])
    sys.addaudithook(audit)


def main() -> None:
    entry_module, config_file, model_name, result_file, log_file = sys.argv[1:]
    del sys.argv[1:]  # A handler may parse the command line.
    root = str(Path.cwd())
    sys.path[0] = root  # Python put this file's folder there, and the archive must come first.
    watch(log_file)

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
