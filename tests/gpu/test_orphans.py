"""What a killed job leaves behind is named and ended."""

import json
import os
import pathlib
import subprocess
import sys

import pytest
from harness import ROOT, SCRIPTS, VRAMSCOPE, card, entry, findings, mib, smi_used, wait_for

LIBRARIES = ROOT / "tests" / "jobs" / "libraries"
TORCHRUN = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"


@pytest.mark.parametrize("attached", [True, False], ids=["attached", "plain"])
def test_q4_leftover_workers_are_one_family_and_k_ends_them(start, request, measured, attached):
    job = start(SCRIPTS / "q4_leftover_workers.py", attached=attached)
    workers = job.read()
    job.adopt(workers)
    used = smi_used()[job.pid]
    assert findings(workers[0]) == []

    job.process.kill()
    job.process.wait()
    (finding,) = wait_for(lambda: findings(workers[0]))
    measured(f'"{finding["evidence"]}"')
    assert (finding["kind"], finding["pids"], finding["bytes"], finding["certain"]) == (
        "orphan",
        workers,
        used,
        True,
    )
    assert (entry(job.pid)["alive"], entry(job.pid)["held_by"]) == (False, workers)

    screen = request.getfixturevalue("screen")
    screen.select(job.pid)
    screen.press("K")
    screen.line_with("End 2 processes?")
    screen.press("y")
    report = screen.line_with("Ended")
    measured(f'K: "{report}"')
    assert report == f"Ended {workers[0]}, {workers[1]}; returned {used / (1 << 30):.1f} GiB."
    assert job.pid not in smi_used()


def kill_and_clean(*arguments):
    """Runs as PID 1 of a namespace of its own, so that `clean` can reach nothing else."""

    def vramscope(*words):
        return json.loads(subprocess.run([VRAMSCOPE, "--json", *words], stdout=subprocess.PIPE).stdout)

    def workers():
        return sorted(int(name[7:]) for name in os.listdir() if name.startswith("worker-"))

    # In a session of its own, as a login's jobs are.
    parent = subprocess.Popen([sys.executable, *arguments], stdout=sys.stderr, start_new_session=True)
    wait_for(lambda: len(workers()) == 2, 180)
    healthy, used = vramscope(), smi_used()
    parent.kill()
    parent.wait()
    try:
        (finding,) = wait_for(
            lambda: [each for each in vramscope("--idle", "1")["findings"] if each.get("certain")], 20
        )
    except AssertionError:
        subprocess.run([VRAMSCOPE, "doctor"], stdout=sys.stderr, env={**os.environ, "VRAMSCOPE_LOG": "log"})
        sys.exit(pathlib.Path("log").read_text())
    # The whole default watch, in which the threads of CUDA and NCCL must not pass for work.
    outcome = vramscope("clean", "--yes")
    orphans = [each for each in healthy["findings"] if each["kind"] == "orphan"]
    print(json.dumps([orphans, workers(), sum(used.values()), finding, outcome, smi_used()]))


@pytest.mark.takes_turns
@pytest.mark.parametrize(
    "job",
    [
        "loader.py",
        "pool.py spawn",
        f"{TORCHRUN} rank.py gloo",
        f"{TORCHRUN} rank.py nccl",
        "lightning_job.py",
    ],
)
def test_clean_ends_what_a_killed_job_left(job, tmp_path, measured):
    arguments = [str(LIBRARIES / word) if word.endswith(".py") else word for word in job.split()]
    unshare = ["unshare", *(["--user", "--map-root-user"] if os.geteuid() else [])]
    unshare += ["--pid", "--fork", "--kill-child", "--mount-proc", sys.executable, __file__, *arguments]
    loopback = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
    environment = {**os.environ, **loopback, "VRAMSCOPE_INSTALLED": VRAMSCOPE}
    # Work from outside the namespace might be these processes', and would leave them only probable.
    with card(alone=True):
        said = subprocess.check_output(unshare, cwd=tmp_path, env=environment)
    false_alarms, workers, used, finding, outcome, left = json.loads(said)
    measured(f'"{finding["evidence"]}" clean returned {mib(outcome["returned"])}')
    assert (false_alarms, finding["pids"], outcome["ended"], left) == ([], workers, workers, {})
    assert outcome["returned"] == finding["bytes"]
    # Lightning's first rank was the parent, and its memory went with it.
    assert outcome["returned"] == used or "lightning" in job


if __name__ == "__main__":
    kill_and_clean(*sys.argv[1:])
