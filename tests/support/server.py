"""A real `luce serve` process on a free loopback port."""

import re
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

LUCE = [sys.executable, "-c", "import sys; from luce.cli.main import main; sys.exit(main())"]
FORK_SERVER = "luce.serve.workers.fork_server"


@dataclass
class Server:
    process: subprocess.Popen
    log: Path
    url: str
    http: httpx.Client

    def engine(self):
        return child_running(self.process, "luce.engine.ipc.worker")

    def fork_server(self):
        return child_running(self.process, FORK_SERVER)


def live_matches(processes, condition):
    """Returns the processes or threads that meet a condition, without those that ended after they were listed."""
    matches = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if condition(process):
                matches.append(process)
    return matches


def child_running(parent, module):
    [child] = live_matches(psutil.Process(parent.pid).children(), lambda child: module in child.cmdline())
    return child


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)
    return result


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@contextmanager
def serving(folder, *overrides):
    log = folder / "server.log"
    with log.open("w") as errors:
        process = subprocess.Popen([*LUCE, "serve", "serve.port=0", *overrides], stderr=errors)

    def announced():
        assert process.poll() is None, log.read_text()
        return re.search(r"(http://\S+)/v1", log.read_text())

    try:
        url = eventually(announced, 300)[1]
        with httpx.Client(base_url=url, timeout=60, trust_env=False) as http:
            yield Server(process, log, url, http)
    finally:
        process.kill()
        process.wait()


def metrics_of(server, model=None):
    text = server.http.get("/metrics", params={"model": model} if model else None).text
    lines = (line.rpartition(" ") for line in text.splitlines() if line[:1] != "#")
    return {name: float(value) for name, _, value in lines}
