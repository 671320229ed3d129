"""Records the demo on a real GPU with 80 GB or more, using PyTorch.

    python3 scripts/record_demo.py target/release assets

Every figure is as measured. The host's name, user names, paths and GPU UUIDs are replaced, and the
jobs' ancestors are dropped. What one job answers to `holders` and `peak` is saved beside the samples.
"""

from __future__ import annotations

import getpass
import gzip
import json
import os
import pathlib
import signal
import subprocess
import sys
import tempfile
import time
from typing import Any

SAMPLES, INTERVAL = 120, 0.25


def record(built: pathlib.Path, path: str) -> dict[str, Any]:
    vramscope = str(built / "vramscope")
    jobs: list[subprocess.Popen[str]] = []
    workers: list[int] = []

    def start(*command: str, directory: pathlib.Path = pathlib.Path(__file__).parent / "demo") -> Any:
        jobs.append(
            subprocess.Popen(command, cwd=directory, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        )
        return jobs[-1]

    try:
        start("python", "train.py", "--model", "encoder-700m")
        start(vramscope, "run", "--", "python", "evaluate.py", "--split", "test")
        leaking = start(vramscope, "run", "--", "python", "speech.py")
        start("examples/job", "--hold", directory=built)
        starved = start(vramscope, "run", "--", "python", "serve.py")
        doomed = start(vramscope, "run", "--", "python", "finetune.py", "--workers", "4")
        workers = [os.pidfd_open(int(pid)) for pid in doomed.stdout.readline().split()]
        recorder = start(
            vramscope,
            "record",
            path,
            f"--count={SAMPLES}",
            f"--interval={INTERVAL}",
            "--note=demo, from a real GPU",
        )
        time.sleep(9)
        doomed.kill()
        doomed.wait()
        time.sleep(7)
        starved.communicate("\n")
        if recorder.wait() != 0:
            sys.exit("the recording failed")
        commands = {
            "holders": ["holders"],
            "growth": ["holders", "--growth=10"],
            "peak": ["peak", "--seconds=2"],
        }
        answers = {
            name: json.loads(subprocess.check_output([vramscope, *words, str(leaking.pid), "--json"]))
            for name, words in commands.items()
        }
        return {"pid": leaking.pid, **answers}
    finally:
        for job in jobs:
            job.kill()
        for worker in workers:
            signal.pidfd_send_signal(worker, signal.SIGKILL)


def at_home(document: Any) -> str:
    line = json.dumps(document, separators=(",", ":"))
    line = line.replace(str(pathlib.Path(__file__).resolve().parent / "demo"), "/home/user1")
    line = line.replace(str(pathlib.Path(sys.argv[1]).resolve()), "/home/user1")
    return line.replace(sys.prefix, "/home/user1/.venv").replace(f"({getpass.getuser()})", "(user1)")


def anonymous(sample: Any) -> str:
    sample["host"]["name"] = "node7"
    processes = sample["processes"].items()
    sample["processes"] = {
        pid: {**each, "user": "user1"} for pid, each in processes if (each["files"] or {}).get("devices")
    }
    for oom in sample.get("ooms", ()):
        oom["user"] = "user1"
    line = at_home(sample)
    for gpu in sample["gpus"]:
        line = line.replace(gpu["uuid"][4:], f"11111111-2222-3333-4444-{gpu['index']:012}")
    return line + "\n"


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        # Earlier reports would show in the recording.
        os.environ["XDG_STATE_HOME"] = scratch
        answers = record(pathlib.Path(sys.argv[1]).resolve(), f"{scratch}/raw")
        with gzip.open(f"{sys.argv[2]}/demo-answers.json.gz", "wt") as file:
            file.write(at_home(answers))
        with open(f"{scratch}/raw") as raw, gzip.open(f"{sys.argv[2]}/demo.jsonl.gz", "wt") as demo:
            demo.write(raw.readline())
            demo.writelines(anonymous(json.loads(line)) for line in raw)


if __name__ == "__main__":
    main()
