"""Faults that no single input explains, and a clean stop, on real worker processes."""

import asyncio
import subprocess
import sys
from functools import partial

import pytest

from support.pools import outcome, run_pool
from support.projects import write_tree

HANDLER = """
import atexit, os, sys, time
from types import SimpleNamespace
from surehand import Handler

class LateGpu:
    '''Stands in for a GPU, on which a kernel's error is raised by whatever waits for it next.'''

    has_failed = False

    def is_initialized(self):
        return True

    def synchronize(self):
        if self.has_failed:
            raise RuntimeError("CUDA error: device-side assert triggered")

class Faulty(Handler):
    calls = 0
    is_broken = False

    def load(self, model_dir, device):
        self.gpu, self.examples = LateGpu(), self.options.get("examples", [])
        self.audit = open(model_dir / "audit", "a")
        atexit.register((model_dir / "exited").touch)
        atexit.register(time.sleep, self.options.get("exit_seconds", 0))
        assert self.fork("fork and exit") == 5 if self.options.get("forks") else True
        assert not self.options.get("fails_to_load")

    def preprocess(self, item):
        if item == "bad early kernel":
            self.launch_bad_kernel()
        return item

    def predict(self, items, most_items: int = 99, dies_at_call: int = 0, pause: float = 0):
        self.calls += 1
        self.audit.write(f"{items}\\n")
        time.sleep(pause * len(items))
        if "die" in items or len(items) > most_items or self.calls == dies_at_call:
            os._exit(9)
        if "bad kernel" in items:
            self.launch_bad_kernel()
        if self.is_broken or "raise" in items:
            raise RuntimeError("the session is closed")
        self.is_broken = "break" in items
        return [self.fork(item) if str(item).startswith("fork") else item for item in items]

    def postprocess(self, answer):
        self.gpu.synchronize()  # As copying a tensor to the CPU does
        return answer

    def launch_bad_kernel(self):
        sys.modules["torch"] = SimpleNamespace(cuda=self.gpu)
        self.gpu.has_failed = True

    def fork(self, how):
        if child := os.fork():
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if how == "fork and exit":
            sys.exit(5)
        if how == "fork and raise":
            raise ValueError
"""


@pytest.fixture
def run(tmp_path):
    write_tree(tmp_path, {"faulty.py": HANDLER})
    return partial(run_pool, tmp_path / "faulty.py")


def test_a_worker_that_fails_every_call_is_replaced_after_three_requests(run):
    async def break_one(pool):
        await pool.submit(["break"])
        return [await outcome(pool, [n]) for n in range(20)]

    outcomes, restarts = run(break_one)
    assert [each.code for each in outcomes[:3]] == ["model_failed"] * 3
    assert (outcomes[3:], restarts) == ([[n] for n in range(3, 20)], {"broken": 1})


def test_the_health_check_runs_an_example_and_never_a_callers_item(run, tmp_path):
    async def bad_inputs(pool):
        return [await outcome(pool, [item]) for item in ("paid", *["raise"] * 3, "next")]

    run(bad_inputs, {"examples": ["example"]})
    calls = (tmp_path / "audit").read_text().split()
    assert calls == [
        f"['{item}']" for item in ("example", "paid", *["raise"] * 3, "example", "next")
    ]


def test_an_input_that_has_crashed_workers_is_refused_without_another_reload(run):
    async def send_again(pool):
        return [await outcome(pool, ["good", "die"]) for _ in range(3)], await pool.submit(["good"])

    (errors, good), restarts = run(send_again)
    assert [(each.code, str(each)[:13]) for each in errors] == [
        ("worker_died", "instances[1]:")
    ] * 3
    assert (good, restarts) == (["good"], {"crash": 3})


def test_no_input_is_blamed_for_a_crash_at_every_tenth_call(run):
    async def crowd(pool):
        return await asyncio.gather(*(outcome(pool, [n] * 4, dies_at_call=10) for n in range(45)))

    outcomes, restarts = run(crowd, max_batch_size=16)
    assert outcomes == [[n] * 4 for n in range(45)]
    assert restarts["crash"] > 1


@pytest.mark.parametrize(
    ("parameters", "count", "cause"),
    [
        ({"most_items": 16}, 640, "crash"),
        pytest.param({"pause": 0.02}, 128, "hang", marks=pytest.mark.slow),
    ],
)
def test_chunks_that_kill_by_their_size_are_made_smaller(run, caplog, parameters, count, cause):
    items = list(range(count))
    answers, restarts = run(lambda pool: pool.submit(items, parameters), chunk_timeout=0.6)
    assert answers == items
    assert 1 <= restarts[cause] <= 2
    assert "max_batch_size" in caplog.text


@pytest.mark.parametrize("bad", ["bad kernel", "bad early kernel"])
def test_a_kernels_error_is_blamed_on_the_call_that_launched_it(run, bad):
    async def crowd(pool):
        return await asyncio.gather(*(outcome(pool, [item]) for item in [*range(10), bad]))

    (*good, error), restarts = run(crowd)
    assert (good, error.code) == ([[n] for n in range(10)], "worker_died")
    assert restarts == {"cuda": 3 if bad == "bad kernel" else 2}


def test_a_child_that_the_handler_forks_never_goes_on_as_a_worker(run):
    async def fork_in_each_way(pool):
        ways = ["fork and exit", "fork and raise", "fork and return", "good"]
        return [await outcome(pool, [way]) for way in ways]

    assert run(fork_in_each_way, {"forks": True}, chunk_timeout=3) == (
        [[5], [1], [0], ["good"]],
        {},
    )


def test_workers_exit_by_themselves_at_a_stop(run, tmp_path):
    run(lambda pool: pool.submit(["a"]))
    assert (tmp_path / "exited").exists()
    assert (tmp_path / "audit").read_text() == "['a']\n"


def test_a_worker_whose_load_fails_exits_by_itself(run, tmp_path):
    with pytest.raises(Exception, match="AssertionError"):
        run(None, {"fails_to_load": True, "exit_seconds": 0.2})
    assert (tmp_path / "exited").exists()


def test_a_clean_up_that_is_cut_short_is_logged(run, caplog, monkeypatch):
    monkeypatch.setattr("surehand.workers.handle._EXIT_WAIT_SECONDS", 0.1)
    run(lambda pool: pool.submit(["a"]), {"exit_seconds": 3})
    assert "Worker 0 had not exited after 0.1 s" in caplog.text


def test_a_stop_at_once_does_not_wait_for_a_workers_clean_up(run, tmp_path):
    async def stop_twice(pool):
        stopping = asyncio.ensure_future(pool.stop())
        await asyncio.sleep(0)
        pool.abort_requests()
        await stopping

    run(stop_twice, {"exit_seconds": 3})
    assert not (tmp_path / "exited").exists()


ON_A_FULL_DISK = """
import asyncio, contextlib, os, sys, tempfile
from pathlib import Path
from surehand.core.engine.discovery import HandlerFile
from surehand.core.engine.loading import ModelSpec
from surehand.core.model_config import ModelConfig
from surehand.workers.launch import in_processes
from surehand.workers.pool import WorkerPool

async def main(folder=Path.cwd(), config=ModelConfig({"device": "cpu"})):
    launch = in_processes(ModelSpec(HandlerFile(folder / "faulty.py"), folder, config), folder)
    async with WorkerPool("m", launch, config.settings) as pool:
        await pool.loaded()
        with open(Path(tempfile.gettempdir(), "fill"), "wb", 0) as file:
            with contextlib.suppress(OSError):
                while True:
                    file.write(bytes(4096))
        print(await pool.submit(["a"]))
        os.kill(pool.workers[0].pid, 9)
        print(await pool.submit(["b"]))

asyncio.run(main())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it mounts a small tmpfs")
@pytest.mark.parametrize("has_memfd", [True, False])
def test_workers_run_and_are_replaced_while_the_temporary_folder_is_full(tmp_path, has_memfd):
    program = ON_A_FULL_DISK if has_memfd else "import os; del os.memfd_create" + ON_A_FULL_DISK
    write_tree(tmp_path, {"faulty.py": HANDLER, "main.py": program, "tmp/empty": ""})
    script = 'mount -t tmpfs -o size=2m tmpfs tmp && TMPDIR="$PWD/tmp" exec "$0" main.py'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, sys.executable]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout) == (0, "['a']\n['b']\n"), result.stderr
