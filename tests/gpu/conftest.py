"""The suite for a real GPU. It needs PyTorch, nvidia-smi and tmux, and fails without them."""

import contextlib
import os
import subprocess
import tempfile

import pytest
from harness import PRELUDE, PUPPET, ROOT, Job, Screen, card


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "takes_turns: the test asks for the card itself, and perhaps for all of it"
    )
    if not hasattr(config, "workerinput"):
        # The jobs' reports stay out of the user's own.
        state = tempfile.TemporaryDirectory()
        config.add_cleanup(state.cleanup)
        os.environ["XDG_STATE_HOME"] = state.name


@pytest.fixture(autouse=True)
def _shares_the_card(request):
    with contextlib.nullcontext() if request.node.get_closest_marker("takes_turns") else card(alone=False):
        yield


def pytest_sessionstart(session):
    if "VRAMSCOPE_BUILT" not in os.environ and not hasattr(session.config, "workerinput"):
        subprocess.run(["cargo", "build", "--release", "--lib", "--bins", "--examples"], cwd=ROOT, check=True)


@pytest.fixture
def start():
    """Starts a Python script as a job, or takes a job, and ends it with the test."""
    jobs = []

    def start(script, *arguments, **options):
        jobs.append(script if isinstance(script, Job) else Job.python(script, *arguments, **options))
        return jobs[-1]

    yield start
    for job in jobs:
        job.end()


@pytest.fixture
def puppet(start):
    """Starts a job that has imported PyTorch and runs the code that it is given."""

    def puppet(**options):
        job = start(PUPPET, **options)
        job(PRELUDE)
        return job

    return puppet


@pytest.fixture
def screen():
    opened = Screen()
    yield opened
    opened.close()


@pytest.fixture
def measured(record_property):
    """Adds a line to the figures that the suite prints at its end."""
    return lambda line: record_property("measured", line)


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section("measured")
    reports = terminalreporter.stats.get("passed", []) + terminalreporter.stats.get("failed", [])
    for report in sorted(reports, key=lambda report: report.nodeid):
        for _, line in report.user_properties:
            terminalreporter.line(f"{report.nodeid.split('::test_')[1]}: {line}")
