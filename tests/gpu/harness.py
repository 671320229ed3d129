"""Starts jobs, and asks vramscope and nvidia-smi about them."""

import contextlib
import fcntl
import json
import os
import pathlib
import re
import signal
import subprocess
import sys
import tempfile
import textwrap
import time

ROOT = pathlib.Path(__file__).resolve().parents[2]
BUILT = pathlib.Path(os.environ.get("VRAMSCOPE_BUILT", ROOT / "target" / "release")).resolve()
VRAMSCOPE = os.environ.get("VRAMSCOPE_INSTALLED", str(BUILT / "vramscope"))
PUPPET = ROOT / "tests" / "jobs" / "puppet.py"
SCRIPTS = pathlib.Path(__file__).resolve().parent / "scripts"
MIB = 1 << 20
PRELUDE = """
import torch
MIB = 1 << 20
def block(size): return torch.empty(int(size), dtype=torch.uint8, device="cuda")
"""
EXPANDABLE = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}


def mib(size):
    return f"{size / MIB:,.0f} MiB"


@contextlib.contextmanager
def card(alone):
    """A turn with the GPU, among all the workers of one run. A test that fills the card must have it alone."""
    with open(f"{os.environ['XDG_STATE_HOME']}/card.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        yield


def wait_for(condition, seconds=60):
    """Returns the first true value that `condition` gives."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition did not come true"
        time.sleep(0.05)
    return value


def vramscope(*arguments, code=0):
    done = subprocess.run(
        [VRAMSCOPE, *map(str, arguments)], capture_output=True, text=True, stdin=subprocess.DEVNULL
    )
    assert code is None or done.returncode == code, done.stdout + done.stderr
    return done.stdout


def document(*arguments, code=0):
    return json.loads(vramscope(*arguments, "--json", code=code))


def entry(pid, *arguments):
    return next((process for process in document(*arguments)["processes"] if process["pid"] == pid), None)


def findings(pid, *arguments):
    return [finding for finding in document(*arguments, code=None)["findings"] if pid in finding["pids"]]


def smi_used():
    """What nvidia-smi charges each PID, in bytes."""
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    rows = [line.split(",") for line in subprocess.check_output(query, text=True).splitlines()]
    return {int(pid): int(used) * MIB for pid, used in rows}


def native_program(runtime):
    """`scripts/native.cu`, with a "static" or a "shared" CUDA runtime. It is built once for all the workers of a run."""
    path = f"{os.environ.get('XDG_STATE_HOME', tempfile.gettempdir())}/native-{runtime}"
    with open(f"{path}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not os.path.exists(path):
            options = ["-O2", "-arch=native", "-cudart", runtime, "-lcublas"]
            subprocess.run(["nvcc", *options, "-o", path, SCRIPTS / "native.cu"], check=True)
    return path


def compare_losses(start, measured, job, script, requests, environment=None):
    """Empties a training job's cache again and again, and checks its losses against a plain run of its script.

    Returns how many of the requests returned bytes, and what the job printed.
    """
    results = [document("empty-cache", job.pid, "--timeout", 30)["results"][0] for _ in range(requests)]
    report = job.step()
    steps, captures = len(report["losses"]), report.get("captures", 0)
    alone = start(script, steps, attached=False, environment=environment)
    alone.read()
    identical = alone.read()["losses"] == report["losses"]
    fruitful = sum(result["returned"] > 0 for result in results)
    measured(
        f"{requests} requests, {fruitful} returned bytes; {steps} steps, {captures} captures; bit-identical: {identical}"
    )
    assert identical
    return fruitful, report


class Job:
    """A process in a group of its own, which answers lines with lines of JSON."""

    def __init__(self, command, environment):
        self.process = subprocess.Popen(
            command,
            env={**os.environ, **environment},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        self.pid = self.process.pid
        self._descendants = []

    @classmethod
    def python(cls, script, *arguments, attached=True, environment=None):
        prefix = [VRAMSCOPE, "run", "--"] if attached else []
        return cls([*prefix, sys.executable, str(script), *map(str, arguments)], environment or {})

    def read(self):
        line = self.process.stdout.readline()
        assert line, f"the job ended with status {self.process.wait()}"
        return json.loads(line)

    def tell(self, line=""):
        self.process.stdin.write(line + "\n")
        self.process.stdin.flush()

    def step(self):
        self.tell()
        return self.read()

    def __call__(self, code):
        """For a puppet: runs the code, and returns the value of its last expression."""
        self.tell(json.dumps(textwrap.dedent(code)))
        answer = self.read()
        assert "error" not in answer, answer["error"]
        return answer["value"]

    def adopt(self, pids):
        """Takes on the ending of processes that the job started."""
        self._descendants += [os.pidfd_open(pid) for pid in pids]

    def end(self):
        self.process.kill()
        self.process.wait()
        while self._descendants:
            descriptor = self._descendants.pop()
            try:
                signal.pidfd_send_signal(descriptor, signal.SIGKILL)
            except ProcessLookupError:
                pass
            os.close(descriptor)


class Screen:
    """vramscope's screen, in a tmux server of its own."""

    def __init__(self, *arguments):
        self._directory = tempfile.TemporaryDirectory()
        # In another locale the screen would be drawn in ASCII.
        command = ["env", "LC_ALL=C.UTF-8", VRAMSCOPE, *arguments]
        self._tmux("new-session", "-d", "-x", "150", "-y", "60", *command)
        self.pid = int(self._tmux("display-message", "-p", "#{pane_pid}"))

    def _tmux(self, *arguments):
        command = ["tmux", "-u", "-f", "/dev/null", "-S", self._directory.name + "/socket", *arguments]
        return subprocess.check_output(command, text=True, encoding="utf-8")

    def text(self):
        return self._tmux("capture-pane", "-p")

    def press(self, key):
        self._tmux("send-keys", key)

    def line_with(self, words):
        """Waits for a line that has these words, and returns it without its frame."""
        try:
            found = wait_for(lambda: [line for line in self.text().splitlines() if words in line], 30)[0]
        except AssertionError:
            raise AssertionError(f"no line has {words!r}:\n{self.text()}") from None
        return found.split("│")[1].strip() if "│" in found else found.strip()

    def _table(self):
        """The PIDs from top to bottom, and the one under the cursor."""
        rows = re.findall(r"^\s*(▸?)\s*\d+\s+(\d+) ", self.text(), re.MULTILINE)
        return [int(pid) for _, pid in rows], next((int(pid) for mark, pid in rows if mark), None)

    def select(self, pid):
        """Other tests' jobs come and go meanwhile, so each key must show before the next is pressed."""

        def step():
            pids, current = self._table()
            if pid in pids and current not in (pid, None):
                self.press("Down" if pids.index(current) < pids.index(pid) else "Up")
                wait_for(lambda: self._table()[1] != current, 30)
            elif current == pid == pids[0]:
                self.press("Home")  # A cursor that was never moved stays at the top, whoever is there.
            return current == pid

        wait_for(step, 30)

    def close(self):
        self._tmux("kill-server")
        self._directory.cleanup()
