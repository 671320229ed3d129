"""Attaching to jobs that are already running. The notebook's test needs ipykernel."""

import itertools
import json
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import (
    EXPANDABLE,
    MIB,
    PUPPET,
    ROOT,
    SCRIPTS,
    VRAMSCOPE,
    Job,
    document,
    entry,
    mib,
    vramscope,
    wait_for,
)

TRAINING = SCRIPTS / "graph_training.py"
CACHING = "kept = torch.ones(64 << 20, dtype=torch.uint8, device='cuda'); torch.empty(1 << 30, dtype=torch.uint8, device='cuda')"


def attach(pid):
    results = document("attach", pid, "--yes", "--timeout", 30)["results"]
    assert all(result["attached"] and not result["already"] for result in results), results
    return results


def empty(pid):
    return document("empty-cache", pid, "--timeout", 30)["results"]


def test_a_training_job_is_attached_and_answers(start, measured):
    job = start(TRAINING, attached=False)
    job.read()
    [result] = attach(job.pid)
    assert result["live"] > 0
    assert "model" in vramscope("holders", job.pid)
    wait_for(lambda: empty(job.pid)[0]["returned"])
    measured(f"{mib(result['live'])} live, then {len(job.step()['losses'])} steps")
    assert job.process.wait() == 0


def test_a_job_that_was_once_stopped_is_attached(puppet):
    job = puppet(attached=False)
    job(CACHING + "; None")
    job.process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, job.pid, os.WSTOPPED)
    job.process.send_signal(signal.SIGCONT)
    assert attach(job.pid)[0]["live"] == 64 * MIB
    assert empty(job.pid)[0]["returned"] == 1024 * MIB
    assert job("kept.sum().item()") == 64 * MIB


def test_an_idle_notebook_is_attached_and_answers(tmp_path):
    from jupyter_client import KernelManager

    manager = KernelManager(transport="ipc", ip=str(tmp_path / "kernel"))
    manager.start_kernel()
    try:
        client = manager.client()
        client.start_channels()
        client.wait_for_ready(60)

        def cell(code):
            assert client.execute(code, reply=True, timeout=60)["content"]["status"] == "ok"

        cell(f"import torch; {CACHING}; None")
        pid = manager.provisioner.pid
        assert attach(pid)[0]["live"] == 64 * MIB
        assert "kept" in vramscope("holders", pid)
        assert empty(pid)[0]["returned"] == 1024 * MIB
        cell("assert kept.sum() == 64 << 20")
    finally:
        manager.shutdown_kernel(now=True)


def test_a_launcher_stands_for_its_two_ranks(start, tmp_path, measured):
    script = tmp_path / "rank.py"
    script.write_text(
        f"import os, time, torch\n{CACHING}\ntorch.distributed.init_process_group('gloo')\n"
        "torch.distributed.all_reduce(kept[:8].cpu())\nos.write(1, b'%d\\n' % os.getpid())\ntime.sleep(600)"
    )
    torchrun = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    job = start(Job([sys.executable, *torchrun.split(), str(script)], {"GLOO_SOCKET_IFNAME": "lo"}))
    ranks = [job.read(), job.read()]
    job.adopt(ranks)
    assert sorted(result["pid"] for result in attach(job.pid)) == sorted(ranks)
    named, emptied = vramscope("holders", job.pid), vramscope("empty-cache", job.pid)
    measured(named + emptied)
    assert named.startswith("Each of") and named.count("kept") == 1
    assert emptied.startswith("Each of") and "returned 1.0 GiB" in emptied


def test_cupy_is_attached_and_keeps_the_cache_that_a_graph_may_use(start):
    job = start(PUPPET, attached=False)
    job("import cupy; kept = cupy.ones(64 << 20, 'u1'); cupy.empty(300 << 20, 'u1'); None")
    [result] = attach(job.pid)
    assert (result["live"], result["cached"]) == (64 * MIB, 300 * MIB)
    assert empty(job.pid)[0]["returned"] == 0
    assert job("int(kept[-1])") == 1


def test_jax_is_attached(start):
    job = start(PUPPET, attached=False, environment={"XLA_PYTHON_CLIENT_PREALLOCATE": "false"})
    job("import jax; kept = jax.numpy.ones(64 << 20, 'uint8').block_until_ready()")
    assert attach(job.pid)[0]["live"] == job("jax.devices()[0].memory_stats()['bytes_in_use']") >= 64 * MIB
    assert entry(job.pid)["source"] == "agent"
    assert job("int(kept[-1])") == 1


def test_a_capture_that_began_earlier_is_waited_for(puppet):
    job = puppet(attached=False)
    job(CACHING + "; kept += 1; graph = torch.cuda.CUDAGraph(); torch.cuda.synchronize()")
    job("torch.cuda.set_stream(torch.cuda.Stream()); graph.capture_begin(); kept += 1")
    attach(job.pid)
    assert "capturing" in document("empty-cache", job.pid, "--timeout", 2, code=1)["results"][0]["error"]
    job("kept += 1; graph.capture_end()")
    assert empty(job.pid)[0]["returned"] == 1024 * MIB
    assert job("graph.replay(); kept[0].item()") == 4


def finish_beside(job, alone):
    """Ends a run, and checks its losses against one that was left alone."""
    report = job.step()
    steps = len(report["losses"])
    alone.tell(str(steps))
    assert alone.read()["losses"][:steps] == report["losses"]
    return f"{steps} steps and {report['captures']} captures, bit-identical"


def test_500_injections_and_a_death_at_each_step_leave_the_losses_bit_identical(start, tmp_path, measured):
    alone, job = start(TRAINING, attached=False), start(SCRIPTS / "forbidding.py", TRAINING, attached=False)
    for source, library in [("steps.c", "libsteps.so"), ("nvml.c", "libnvidia-ml.so.1")]:
        subprocess.run(
            ["cc", "-shared", "-fPIC", "-o", tmp_path / library, ROOT / "tests/standins" / source], check=True
        )
    job.read(), alone.read()
    # Starting the real NVML is most of a run's time, so these monitors are told of the job by the stand-in.
    opened = subprocess.getoutput(f"ls -l /proc/{job.pid}/fd")
    minor = re.search(r"/dev/nvidia(\d+)", opened)[1]
    gpu = (ROOT / "tests/scenarios/h100.txt").read_text().strip()
    (tmp_path / "scenario").write_text(f"{gpu} minor={minor}\nprocess gpu=0 pid={job.pid} used={MIB}\n")
    environment = {"LD_LIBRARY_PATH": str(tmp_path), "STANDIN_DIR": str(tmp_path)}

    def inject(step=None):
        killing = {} if step is None else {"LD_PRELOAD": "libsteps.so", "STEP": str(step)}
        command = [VRAMSCOPE, "attach", str(job.pid), "--yes", "--timeout", "30"]
        return subprocess.run(
            command, env={**environment, **killing}, cwd=tmp_path, capture_output=True, text=True
        )

    with ThreadPoolExecutor(4) as pool:
        # Only code that ran in the job can know of the variable.
        assert {ran.stderr for ran in pool.map(inject, [None] * 500) if "forbids" not in ran.stderr} == set()
    deaths = next(step for step in itertools.count() if inject(step).returncode != -signal.SIGKILL)
    assert deaths > 60
    job.process.send_signal(signal.SIGUSR1)
    wait_for(lambda: document("attach", job.pid, "--yes", code=None)["results"][0]["attached"])
    wait_for(lambda: empty(job.pid)[0]["returned"])
    measured(f"500 injections, {deaths} deaths; {finish_beside(job, alone)}")
    assert job.process.wait() == 0


@pytest.mark.parametrize("environment", [{}, EXPANDABLE], ids=["default", "expandable"])
def test_freeing_on_the_jobs_own_thread_leaves_the_losses_bit_identical(start, measured, environment):
    """With one GPU, the agent has to be told that the job is sharded."""
    alone, job = (
        start(TRAINING, attached=False, environment=environment),
        start(PUPPET, environment=environment),
    )
    job(f"""
        import runpy, sys
        from vramscope.frameworks import empty_cache
        plan = empty_cache._plan
        empty_cache._plan = lambda adapters: plan(adapters)._replace(is_sharded=True)
        sys.path.append({str(SCRIPTS)!r})
    """)
    job.tell(json.dumps(f"runpy.run_path({str(TRAINING)!r}); None"))
    job.read(), alone.read()
    fruitful = sum(empty(job.pid)[0]["returned"] > 0 for _ in range(20))
    measured(f"20 requests, {fruitful} returned bytes; {finish_beside(job, alone)}")
    assert fruitful > 5
    # Now the job is asleep, waiting for its next line.
    job.read()
    job(f"import torch; {CACHING}; None")
    assert empty(job.pid)[0]["returned"] > 900 * MIB
