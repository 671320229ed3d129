"""A small machine for one test, like that of `tests/cli/world.rs`, and the jobs that run in it.

The test runs as PID 1 of PID, mount and network namespaces of its own, with stand-in GPUs. Nothing
outside can be seen, reached or signalled, and whatever it leaves running ends with it.

This needs only the standard library, so that `cargo test` can run the tests of `portable/` where
pytest is not installed, with `python world.py portable/test_holders.py`.
"""

import ctypes
import fcntl
import functools
import inspect
import json
import os
import runpy
import shlex
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import textwrap
import time
import traceback
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
VRAMSCOPE = os.environ.get("VRAMSCOPE_EXECUTABLE", str(ROOT / "target/debug/vramscope"))
PYTHON = sys.executable
HAS_GIL = getattr(sys, "_is_gil_enabled", lambda: True)()
MIB = 1 << 20
# What the stand-in charges for a context.
CONTEXT = 518 * MIB

# Code that leaves 100 MiB live and 300 MiB cached.
CACHING = "kept = Tensor(100 * MIB); Tensor(300 * MIB)"
KEPT = "kept = Tensor(8 * MIB)"
# Code that attaches a job which was not started under `run`.
ATTACH = (
    f"sys.path.append(subprocess.getoutput('{VRAMSCOPE} python-path')); import vramscope; vramscope.attach()"
)
THREADS = "len(os.listdir('/proc/self/task'))"

_NEW_MOUNTS, _NEW_USER, _NEW_PIDS, _NEW_NETWORK = 0x20000, 0x10000000, 0x20000000, 0x40000000
_PR_SET_PDEATHSIG, _SIOCSIFFLAGS = 1, 0x8914
_TIMEOUT_SECONDS = 200
# Replaces /proc, and gives /dev the GPUs' device files and none of the machine's own.
_MOUNTS = """
mount --make-rprivate /; mount -t proc proc /proc
mkdir dev; mount -t tmpfs -o mode=755 dev dev; mkdir -m 1777 dev/shm; ln -s /proc/self/fd dev/fd
for name in null zero urandom; do : >dev/$name; mount --bind /dev/$name dev/$name; done
for minor in 0 1 2 3 4 5 6 7; do : >dev/nvidia$minor; done
mount --rbind dev /dev
"""
_libc = ctypes.CDLL(None, use_errno=True)


def within(scenario):
    """Runs the decorated test in a world with the GPUs of `tests/scenarios/NAME.txt`."""

    def decorate(test):
        @functools.wraps(test)
        def isolated(**arguments):
            drivers = _drivers()

            def as_init():
                _enter(directory, scenario, drivers)
                test(**arguments)

            def as_parent():
                _unshare()
                _in_child(as_init)

            with tempfile.TemporaryDirectory() as directory:
                _in_child(as_parent)

        return isolated

    return decorate


class ChildError(AssertionError):
    """Holds the traceback of a child process."""


def _in_child(work):
    with tempfile.TemporaryFile("w+", encoding="utf-8") as outcome:
        child = os.fork()
        if child == 0:
            try:
                _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
                work()
                outcome.write("passed")
            except BaseException as error:
                outcome.write(str(error) if isinstance(error, ChildError) else traceback.format_exc())
            finally:
                outcome.flush()
                os._exit(0)
        status = os.waitpid(child, 0)[1]
        outcome.seek(0)
        if (said := outcome.read()) != "passed":
            raise ChildError(said or f"the test's process ended with wait status {status}")


def _unshare():
    user, group = os.geteuid(), os.getegid()
    if _libc.unshare(_NEW_PIDS | _NEW_MOUNTS | _NEW_NETWORK | (_NEW_USER if user else 0)) != 0:
        raise OSError(ctypes.get_errno(), "these tests need user namespaces, or root")
    if user:
        for name, text in (("setgroups", "deny"), ("uid_map", f"0 {user} 1"), ("gid_map", f"0 {group} 1")):
            Path("/proc/self", name).write_text(text)


def _enter(directory, scenario, drivers):
    def give_up(*_):
        raise TimeoutError(f"the test took more than {_TIMEOUT_SECONDS} s")

    assert os.getpid() == 1
    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(_TIMEOUT_SECONDS)
    os.chdir(directory)
    path = os.environ["PATH"]
    os.environ.clear()
    os.environ.update(
        PATH=path,
        HOME=directory,
        STANDIN_DIR=directory,
        LD_LIBRARY_PATH=drivers,
        PYTHONPATH=str(ROOT / "tests/standins/python"),
        PYTHONPYCACHEPREFIX=str(ROOT / "target/tmp"),
    )
    subprocess.run(["sh", "-ec", _MOUNTS], check=True)
    with socket.socket() as control:
        # The only interface is loopback, which starts down.
        fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", 1))
    write("scenario", (ROOT / f"tests/scenarios/{scenario}.txt").read_text())


@functools.lru_cache(maxsize=None)
def _drivers():
    """The directory of the stand-in drivers. `cargo test` has built them already."""
    if "STANDIN_DIR" in os.environ:
        return os.environ["LD_LIBRARY_PATH"]
    directory = ROOT / "target/tmp/standins-pytest"
    directory.mkdir(parents=True, exist_ok=True)
    for source, library in (("cuda.c", "libcuda.so.1"), ("nvml.c", "libnvidia-ml.so.1")):
        # Another run of pytest may be using the earlier build.
        draft = directory / str(os.getpid())
        compiler = ["cc", "-shared", "-fPIC", "-O1", "-pthread", "-o", draft]
        subprocess.run([*compiler, ROOT / "tests/standins" / source], check=True)
        draft.replace(directory / library)
    return str(directory)


def write(name, text):
    path = Path(name).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def add_to_scenario(line):
    write("draft", f"{Path('scenario').read_text()}\n{line}\n").replace("scenario")


def events(pid):
    """What the stand-in drivers have logged of one process, such as `context gpu=1`."""
    lines = Path("events").read_text().splitlines() if Path("events").exists() else []
    return [line.replace(f" pid={pid}", "") for line in lines if f"pid={pid}" in line.split()]


def wait_for(condition):
    """Polls until `condition` gives a true value, and returns that."""
    deadline = time.monotonic() + 30
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition did not come true"
        time.sleep(0.02)
    return value


def source(code):
    """Code for a job is a string, or a function whose body is to run as a module's would."""
    if isinstance(code, str):
        return code
    return textwrap.dedent(inspect.getsource(code).partition(":\n")[2])


def _start(command, environment, **streams):
    assert os.getpid() == 1, "processes are started only inside a world"
    return subprocess.Popen(command, env={**os.environ, **environment}, encoding="utf-8", **streams)


class Ran:
    """Runs a command to its end. Keywords are added to its environment."""

    def __init__(self, *command, **environment):
        pipe = subprocess.PIPE
        process = _start(command, environment, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe)
        self.out, self.err = process.communicate()
        self.code = process.returncode
        self.outcome = (self.code, self.out, self.err)
        assert "panicked" not in self.err, self.err

    def ok(self):
        assert self.code == 0, self.outcome
        return self.out

    def json(self):
        assert self.out, self.outcome
        return json.loads(self.out)

    def fails(self, code, *words):
        """It ended with this code and one message, which has all these words."""
        messages = [line for line in self.err.splitlines() if line.startswith("vramscope: ")]
        assert self.code == code and len(messages) == 1, self.outcome
        assert all(word in messages[0] for word in words), self.outcome


def run(arguments, **environment):
    return Ran(VRAMSCOPE, *shlex.split(arguments), **environment)


def run_in_background(arguments):
    return _start([VRAMSCOPE, *shlex.split(arguments)], {}, stdout=subprocess.DEVNULL)


def run_script(code):
    """Runs a whole script under `vramscope run`."""
    return Ran(VRAMSCOPE, "run", "--", PYTHON, "-c", source(code))


def entries(pid):
    return [entry for entry in run("--json").json()["processes"] if entry["pid"] == pid]


def entry_when(pid, condition):
    """Looks until the job's own figures, which a busy machine can delay, satisfy `condition`."""
    return wait_for(lambda: next(filter(condition, entries(pid)), None))


def entry_with_live(pid, size):
    return entry_when(pid, lambda entry: entry["memory"]["live"] == size)


class Job:
    """A Python that runs what it is told. Keywords are added to its environment."""

    def __init__(self, command, *code, stderr=None, **environment):
        command, pipe = [*command, ROOT / "tests/jobs/puppet.py"], subprocess.PIPE
        self.process = _start(command, environment, stdin=pipe, stdout=pipe, stderr=stderr)
        self.pid = self.process.pid
        for each in code:
            self.run(each)

    @classmethod
    def plain(cls, *code, python=PYTHON, **options):
        """It has the stand-in PyTorch at hand, and the helpers of `antics.py`."""
        return cls([python], "from antics import *", *code, **options)

    @classmethod
    def attached(cls, *code, python=PYTHON, **options):
        return cls([VRAMSCOPE, "run", "--", python], "from antics import *", *code, **options)

    def tell(self, code):
        print(json.dumps(source(code)), file=self.process.stdin, flush=True)

    def read(self):
        line = self.process.stdout.readline()
        assert line, f"the job ended with status {self.process.wait()}"
        return json.loads(line)

    def run(self, code):
        """The value of the code's last expression."""
        self.tell(code)
        answer = self.read()
        assert "error" not in answer, answer["error"]
        return answer.get("value")

    def finish(self):
        """Lets it exit as usual. Returns its status, and its standard error if that is piped."""
        said = self.process.communicate()[1]
        return self.process.returncode, said


def _run_without_pytest(path):
    tests = {name: test for name, test in runpy.run_path(path).items() if name.startswith("test_")}
    assert tests, f"{path} has no tests"
    failures = 0
    for name, test in tests.items():
        try:
            test()
        except ChildError as error:
            failures += 1
            print(f"{name} failed:\n{error}", file=sys.stderr, flush=True)
    sys.exit(failures)


if __name__ == "__main__":
    sys.modules["world"] = sys.modules["__main__"]
    _run_without_pytest(sys.argv[1])
