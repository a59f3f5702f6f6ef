"""What the front end imports decides its start-up time and its memory."""

import subprocess
import sys


def test_the_front_end_imports_no_large_library():
    modules = "surehand.cli.main, surehand.cli.serve_built_in, surehand.server.app"
    code = f"import sys, {modules}; print(*sys.modules)"
    imported = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "grpc" in imported
    assert not imported & {"fastapi", "kserve", "kubernetes", "numpy", "pandas", "torch"}
