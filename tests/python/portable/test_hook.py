"""`vramscope hook`, on environments that each test makes."""

import os
import shutil
from pathlib import Path

from world import KEPT, MIB, PYTHON, THREADS, Job, Ran, entry_when, run, within, write

IN_VENV = "env/bin/python"


def make_venv(python=PYTHON):
    Ran(python, "-m", "venv", "--clear", "--without-pip", "env").ok()


def hook(verb):
    return run(f"hook {verb} --python {IN_VENV}")


def install():
    """Returns the site."""
    return Path(hook("install --json").json()["site"])


def hooked(python=PYTHON):
    make_venv(python)
    return install()


def shell(line):
    return Ran("sh", "-ec", line).ok()


def make_read_only(directory):
    shell(f"mount --bind {directory} {directory}; mount -o remount,bind,ro {directory}")


def installed_and_current():
    status = hook("status --json").json()
    return status["installed"], status["current"]


def threads_after(code):
    return Ran(IN_VENV, "-c", f"import os; {code}; print({THREADS})").ok()


def assert_attached(job):
    entry_when(job.pid, lambda entry: entry["attached"] and entry["memory"]["live"] == 8 * MIB)


def assert_starts_silently():
    assert Ran(IN_VENV, "-W", "error", "-c", "import torch; print(1)").outcome == (0, "1\n", "")


@within("two-gpus")
def test_a_hooked_job_is_attached_once_it_uses_cuda_and_once_only():
    hooked()
    for start in (Job.plain, Job.attached):
        job = start(python=IN_VENV)
        assert job.run(THREADS) == 1
        job.run(KEPT)
        assert_attached(job)
        assert job.run(f"import vramscope; vramscope.attach(); {THREADS}") == 2


@within("two-gpus")
def test_every_framework_sets_off_the_hook_and_a_script_of_the_same_name_is_not_run():
    hooked()
    write("vramscope.py", "print('ran')")
    for code in (
        "import torch; torch.Tensor(8)",
        "import cupy; cupy.empty(8)",
        "import jax; jax.allocate(8)",
    ):
        assert threads_after(code) == "2\n"


@within("two-gpus")
def test_the_switch_turns_off_the_hook_and_run_but_not_a_call():
    hooked()
    for start in (Job.plain, Job.attached):
        job = start(KEPT, python=IN_VENV, VRAMSCOPE_ATTACH="0")
        assert job.run(THREADS) == 1
        assert job.run(f"import vramscope; vramscope.attach(); {THREADS}") == 2


@within("two-gpus")
def test_installing_again_upgrades_and_removing_leaves_nothing():
    make_venv()
    before = shell("find env | sort")
    assert installed_and_current() == (False, False)
    package = install() / "_vramscope_hook/vramscope"
    assert (package / "__pycache__").exists()
    write(package / "agent/service.py", "")
    retired = write(package / "agent/retired.py", "")
    assert installed_and_current() == (True, False)
    install()
    assert installed_and_current() == (True, True) and not retired.exists()
    assert "Removed" in hook("remove").ok()
    assert shell("find env | sort") == before
    assert "no hook" in hook("remove").ok()


@within("two-gpus")
def test_the_entry_point_for_newer_pythons_sets_off_the_hook_without_the_import_line():
    site = hooked()
    (site / "vramscope-hook.pth").unlink()
    module, function = (site / "vramscope-hook.start").read_text().strip().split(":")
    assert threads_after(f"import {module}; {module}.{function}(); import torch; torch.Tensor(8)") == "2\n"


@within("two-gpus")
def test_python_starts_silently_when_the_hook_is_damaged_or_removed():
    site = hooked()
    assert_starts_silently()
    (site / "_vramscope_hook/vramscope/agent/watch.py").unlink()
    assert_starts_silently()
    shutil.rmtree(site / "_vramscope_hook")
    assert_starts_silently()
    hook("remove").ok()
    assert_starts_silently()
    assert list(site.iterdir()) == []


@within("two-gpus")
def test_a_package_from_pip_is_preferred_and_never_removed():
    own = write(hooked() / "vramscope/__init__.py", "def attach(): print('from pip')")
    assert "from pip" in Ran(IN_VENV, "-c", "import torch").ok()
    install()
    hook("remove").ok()
    assert own.exists()


@within("two-gpus")
def test_what_cannot_be_hooked_gets_a_reason():
    make_venv()
    hook("install --user").fails(1, "ignores the user site")
    hook("install --readonly").fails(1, "--readonly")
    make_read_only("env")
    hook("install").fails(1, "read-only", "vramscope run")
    run("hook status --python no-such-python").fails(1, "no-such-python", "--python")
    run("hook status --python true").fails(1, "did not answer")
    run("hook status", PATH="/nowhere").fails(1, "no python3 or python")


@within("two-gpus")
def test_a_read_only_system_python_uses_the_user_site_but_conda_does_not():
    def hook_in(home, verb):
        return run(f"hook {verb}", PATH=os.getcwd(), PYTHONHOME=os.path.abspath(home))

    # `home` is a prefix with the standard library and no packages.
    library = Path(os.__file__).parent
    copy = Path("home", *library.parts[-2:])
    copy.mkdir(parents=True)
    for name in set(os.listdir(library)) - {"site-packages", "dist-packages"}:
        (copy / name).symlink_to(library / name)
    shell("cp -a home conda; mkdir conda/conda-meta")
    base = os.path.realpath(PYTHON)
    os.symlink(base, "python")

    make_read_only("conda")
    hook_in("conda", "install").fails(1, "read-only", "--user")
    make_read_only("home")
    for _ in range(2):
        assert "/.local/" in hook_in("home", "install --json").json()["site"]
    assert_attached(Job.plain(KEPT, python=base))
    assert "add --user" in hook_in("conda", "remove").ok()
    hook_in("home", "remove").ok()
    assert not Path(".local").exists()
