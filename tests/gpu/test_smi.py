"""Our nvidia-smi beside the real one, with one quiet job on the GPU. Every command line here only reads."""

import difflib
import os
import re
import signal
import subprocess
import sys

import pytest
from harness import PUPPET, VRAMSCOPE, Job, wait_for

OURS = [VRAMSCOPE, "smi"]
REAL = ["nvidia-smi"]
ONLY_OURS = {"live_memory", "cached_memory", "releasable_memory"}
MOVING_FIELD = re.compile(r"timestamp|temperature\.|power\.draw|clocks_event_reasons_counters\.")
TIMES = r"\w{3} \w{3} [ \d]\d \d\d:\d\d:\d\d \d{4}|\d{4}/\d\d/\d\d \d\d:\d\d:\d\d\.\d{3}"
# The table's temperature and draw, and dmon's first three columns. Their padding is part of the match.
IN_COLUMNS = r"(?<=^\| ...) +\d+(?=C )| +\d+(?=W / )"
IN_DMON = r"(?<=^    \d)( +\d+){3}"
IN_LOG = (
    r"^ +(\w+ Current Temp|GPU T\.Limit Temp|\w+ Power Draw|Duration|Number of Samples|Max|Min|Avg) +: .*"
)
# Whether the driver still has a sample of a quiet process changes from one moment to the next.
IN_PMON = r"(?<=\d     C)( +[\d-]+){2}(?= +- )"

COMMAND_LINES = [
    "",
    "-i 0",
    "-L",
    "--version",
    "--query-gpu name,memory.used --format csv,noheader -i 0",
    "--query-gpu=memory.used",
    "--query-gpu=memory.used --format=noheader",
    "--query-gpu=timestamp,memory.free,fan.speed,power.limit --format=csv,nounits",
    "--query-gpu=NAME --format=csv",
    "--query-gpu=bogus --format=csv",
    "--query-gpu=name --format=csv -i 77",
    "--query-gpu=name --format=csv --id=0,0",
    "--query-gpu=name --format=json",
    "--bogus",
    "--query-compute-apps=pid,name,used_memory --format=csv,noheader,nounits",
    "-q -d MEMORY",
    "-q -d PIDS,UTILIZATION,TEMPERATURE,POWER,MEMORY",
    "dmon -c 2",
    "dmon -c 1 -s pucme",
    "pmon -c 1",
    "pmon -c 1 -s um",
]


def run(program, arguments):
    done = subprocess.run([*program, *arguments], capture_output=True, text=True, timeout=20)
    return f"{done.stdout}{done.stderr}[exit {done.returncode}]\n"


def value(field):
    return run(REAL, [f"--query-gpu={field}", "--format=csv,noheader,nounits", "-i", "0"]).splitlines()[0]


@pytest.fixture(scope="module", autouse=True)
def quiet_job():
    job = Job.python(PUPPET, attached=False)
    try:
        job("import torch; kept = torch.empty(1 << 30, dtype=torch.uint8, device='cuda')")
        # Utilisation lags behind the work, so the first zero may come before the job's start shows.
        wait_for(lambda: all(value("utilization.gpu") == "0" for _ in range(60)), 30)
        yield
    finally:
        job.end()


def shape(text):
    """Keeps the unit and the count of decimals."""
    return re.sub(r"\d", "#", re.sub(r"(?<![.\d])\d+", "#", text))


def masked(text, arguments):
    columns = {"dmon": IN_DMON, "pmon": IN_PMON}.get("".join(arguments[:1]), IN_COLUMNS)
    text = re.sub(f"{TIMES}|{columns}", lambda found: "#" * len(found[0]), text, flags=re.MULTILINE)
    return re.sub(IN_LOG, lambda found: shape(found[0]), text, flags=re.MULTILINE)


def same(real, ours):
    lines = [[repr(line) for line in text.split("\n")] for text in (real, ours)]
    if real != ours:
        diff = difflib.unified_diff(*lines, "nvidia-smi", "vramscope", lineterm="")
        pytest.fail("\n".join(diff), pytrace=False)


def compare(arguments):
    same(*(masked(run(program, arguments), arguments) for program in (REAL, OURS)))


@pytest.mark.parametrize("line", COMMAND_LINES)
def test_a_command_line_gives_the_same(line):
    compare(line.split())


@pytest.mark.parametrize("field", ["uuid", "pci.bus_id", "serial"])
def test_a_gpu_is_chosen_by(field):
    compare(["--query-gpu=index,name", "--format=csv", "-i", value(field)])


@pytest.mark.parametrize("query", ["query-gpu", "query-compute-apps"])
def test_every_field_and_alias_gives_the_same(query):
    listed = [line for line in run(OURS, [f"--help-{query}"]).splitlines() if line.startswith('"')]
    names = [name for name in re.findall(r'"(.+?)"', " ".join(listed)) if name not in ONLY_OURS]
    assert len(names) >= 10

    def by_field(program):
        # A few at a time, so that one name which the driver's version lacks does not hide the rest.
        for start in range(0, len(names), 20):
            some = names[start : start + 20]
            *lines, ending = run(program, [f"--{query}={','.join(some)}", "--format=csv"]).splitlines()
            for name, *cells in zip(some, *(line.split(", ") for line in lines)):
                yield f"{name}: {shape(str(cells)) if MOVING_FIELD.search(name) else cells}"
            yield ending

    same("\n".join(by_field(REAL)), "\n".join(by_field(OURS)))


def test_a_file_gets_the_same(tmp_path):
    def written(program, path):
        return run(program, ["--query-gpu=name", "--format=csv", "-f", str(path)]) + path.read_text()

    same(written(REAL, tmp_path / "real"), written(OURS, tmp_path / "ours"))


@pytest.mark.parametrize("query", ["--query-gpu=name", "--query-compute-apps=pid"])
def test_a_loop_gives_the_same(query):
    def looped(program):
        command = [*program, query, "--format=csv", "-lms", "50"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            lines = [process.stdout.readline() for _ in range(4)]
            process.send_signal(signal.SIGINT)
            return "".join(lines) + f"[exit {process.wait(10)}]"

    same(looped(REAL), looped(OURS))


def test_gputil_gives_the_same_through_a_link(tmp_path):
    (tmp_path / "nvidia-smi").symlink_to(VRAMSCOPE)
    script = """
import GPUtil
for gpu in GPUtil.getGPUs():
    assert 0 < gpu.temperature < 120
    for name, value in vars(gpu).items():
        print(name, "#" if name == "temperature" else value)
print(GPUtil.getAvailable())
"""

    def answers(path):
        environment = {**os.environ, "PATH": path}
        return subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)

    real = answers(os.environ["PATH"])
    assert "uuid GPU-" in real
    same(real, answers(str(tmp_path)))
