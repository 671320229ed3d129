"""What only some versions of Python do. `.ci/run` also runs all of `portable/` on each."""

import pytest
from portable.test_hook import IN_VENV, assert_attached, hooked
from world import KEPT, MIB, ROOT, Job, Ran, entry_with_live, run, within


def interpreter(name):
    path = ROOT / f"target/pythons/{name}/bin/python"
    assert path.exists(), f"{path} is missing; run scripts/make-pythons"
    return path


@within("two-gpus")
def test_holders_is_refused_without_the_gil_and_the_remedy_works():
    job = Job.attached(KEPT, python=interpreter("free-threaded"))
    entry_with_live(job.pid, 8 * MIB)
    run(f"holders {job.pid}").fails(1, "without the GIL", "PYTHON_GIL=1")
    job = Job.attached(KEPT, python=interpreter("free-threaded"), PYTHON_GIL="1")
    entry_with_live(job.pid, 8 * MIB)
    assert run(f"holders {job.pid} --json").json()["holders"][0]["paths"] == ["kept"]


@pytest.mark.parametrize("name", ["libraries", "newest"])
@within("two-gpus")
def test_a_profile_lists_only_the_jobs_own_work(name):
    job = Job.attached("from meddling import *", KEPT, python=interpreter(name))
    listed = str(job.run("profiled(lambda: beats(3))"))
    assert "beats" in listed and "/vramscope/" not in listed
    # The thread also starts unseen while a tool is listening already.
    job = Job.attached("from meddling import *", python=interpreter(name))
    assert job.run("monitored_threads(lambda: (Tensor(8), beats(3)))") == 1


@within("two-gpus")
def test_python_3_15_attaches_without_the_hooks_import_line():
    site = hooked(interpreter("newest"))
    assert "Executing entry point: _vramscope_start:start" in Ran(IN_VENV, "-v", "-c", "").err
    # Python 3.18 ignores import lines.
    (site / "vramscope-hook.pth").write_text("")
    assert_attached(Job.plain(KEPT, python=IN_VENV))
