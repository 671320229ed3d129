"""Our nvidia-smi beside the real one, with one quiet job on the GPU. Every command line here only reads.

The tests of clients need GPUtil, cwltool and Toil to be importable, and micromamba on PATH.
"""

import difflib
import os
import re
import select
import shutil
import signal
import subprocess
import sys
import time

import pytest
from harness import PUPPET, ROOT, VRAMSCOPE, Job, wait_for

OURS = [VRAMSCOPE, "smi"]
REAL = [shutil.which("nvidia-smi")]
ONLY_OURS = {"live_memory", "cached_memory", "releasable_memory"}
MOVING_FIELD = re.compile(r"timestamp|temperature\.|power\.draw|clocks_event_reasons_counters\.")
TIMES = r"\w{3} \w{3} [ \d]\d \d\d:\d\d:\d\d \d{4}|\d{4}/\d\d/\d\d \d\d:\d\d:\d\d\.\d{3}|^ (\d{8} +)?\d\d:\d\d:\d\d"
# The table's temperature and draw, and dmon's first three columns. Their padding is part of the match.
IN_COLUMNS = r"(?<=^\| ...) +\d+(?=C )| +\d+(?=W / )"
IN_DMON = r"(?<=   \d)( +\d+){3}(?=( +\d+){8})|(?<=^.{139})( +\d+){2}(?= $)"
IN_LOG = (
    r"^ +(\w+ Current Temp|GPU T\.Limit Temp|\w+ Power Draw|Duration|Number of Samples|Max|Min|Avg"
    r"|[TR]x Throughput) +: .*|<(gpu_temp|gpu_temp_tlimit|memory_temp|\w+_power_draw|[tr]x_util)>.*"
)
# NVML has no call for these, so ours are N/A.
PRIVATE = r"^( +(?:GPU Part Number|Sparse Operation Mode) +: |\t+<(?:gpu_part_number|sparse_operation_mode)>)[^<\n]*"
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
    "dmon -c 1 -o DT",
    "pmon -c 1 -o T",
    "dmon -c 1 -i 0,77",
    "-a",
    "-q -u",
    "-q -d BOGUS",
    "-q -x -d MEMORY",
    "topo -mp",
]
SECTIONS = """ECC CLOCK COMPUTE SUPPORTED_CLOCKS ACCOUNTING ENCODER_STATS SUPPORTED_GPU_TARGET_TEMP VOLTAGE FBC_STATS
ROW_REMAPPER GSP_FIRMWARE_VERSION POWER_SMOOTHING POWER_PROFILES""".split()
COMMAND_LINES += [f"-q -d {section}" for section in [*SECTIONS, ",".join(SECTIONS)]]
CLIENT_LINES = [
    line.removeprefix("nvidia-smi").strip()
    for line in (ROOT / "tests/data/nvidia-smi-lines.txt").read_text().splitlines()
    # The help's prose is our own, so only its names are compared.
    if not line.startswith("#") and "--help" not in line
]


def run(program, arguments):
    """With nothing on PATH, ours cannot hand a line to the real program. A loop is ended after its first round."""
    environment = {**os.environ, "PATH": ""}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([*program, *arguments], env=environment, text=True, **pipes) as process:
        if {"-l", "-lms"} & set(arguments):
            assert select.select([process.stdout], [], [], 20)[0]
            # The first round may come in several writes, and the next is at least a second away.
            time.sleep(0.4)
            process.send_signal(signal.SIGINT)
        return f"{process.communicate(timeout=20)[0]}[exit {process.returncode}]\n"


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


def masked_row(row, fields):
    cells = row.split(", ")
    if len(cells) != len(fields):
        return row
    return ", ".join(
        shape(cell) if MOVING_FIELD.search(field) else cell for field, cell in zip(fields, cells)
    )


def masked(text, arguments):
    if query := re.search(r"--query-gpu=(\S+)", " ".join(arguments)):
        text = "\n".join(masked_row(row, query[1].rstrip(",").split(",")) for row in text.split("\n"))
    text = re.sub(PRIVATE, r"\1", text, flags=re.MULTILINE)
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


@pytest.mark.parametrize("line", dict.fromkeys(COMMAND_LINES + CLIENT_LINES))
def test_a_command_line_gives_the_same(line):
    compare(line.split())


@pytest.mark.parametrize("field", ["uuid", "pci.bus_id", "serial"])
def test_a_gpu_is_chosen_by(field):
    compare(["--query-gpu=index,name", "--format=csv", "-i", value(field)])


@pytest.mark.parametrize("query", ["query-gpu", "query-compute-apps", "query-remapped-rows"])
def test_every_field_and_alias_gives_the_same(query):
    def listed(program):
        lines = re.findall(r'^"[\w.]+"(?: or .*)?$', run(program, [f"--help-{query}"]), flags=re.MULTILINE)
        return sorted(set(re.findall(r'"(.+?)"', " ".join(lines))) - ONLY_OURS)

    names = listed(REAL)
    assert len(names) >= 10 and names == listed(OURS)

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


def test_a_line_that_we_lack_is_handed_over(tmp_path):
    (tmp_path / "nvidia-smi").symlink_to(VRAMSCOPE)
    environment = {**os.environ, "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    for line in ["topo -p2p r", "mig -lgip", "--query-supported-clocks=mem --format=csv"]:
        ours = subprocess.check_output(["nvidia-smi", *line.split()], env=environment, text=True)
        same(run(REAL, line.split()), f"{ours}[exit 0]\n")


def test_a_long_name_gives_the_same():
    name = "/a/very/long/path/to/an/environment/with/a/program_of_a_long_name"
    script = """
import ctypes, sys
cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
print(cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0), flush=True)
sys.stdin.read()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    environment = {**os.environ, "PYTHONHOME": sys.base_prefix}
    with subprocess.Popen([name, "-c", script], executable=sys.executable, env=environment, **pipes) as job:
        assert job.stdout.readline() == b"0\n"
        for line in ["", "-q -d PIDS", "pmon -c 1 -s m"]:
            rows = [re.findall(r".*program_of.*", run(program, line.split())) for program in (REAL, OURS)]
            assert rows[0] and rows[0] == rows[1]


def test_clients_find_the_gpus_with_only_the_link_on_path(tmp_path):
    script = """
from cwltool.cuda import cuda_version_and_device_count
from toil.lib.accelerators import count_nvidia_gpus, have_working_nvidia_smi
print(*cuda_version_and_device_count(), count_nvidia_gpus(), have_working_nvidia_smi())
"""
    (tmp_path / "nvidia-smi").symlink_to(VRAMSCOPE)
    environment = {**os.environ, "PATH": str(tmp_path), "HOME": str(tmp_path)}
    cuda, count = re.search(r"CUDA Version *: (\S+)", run(REAL, ["--version"]))[1], value("count")
    said = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert said.split() == [cuda, count, count, "True"]
    info = subprocess.check_output([shutil.which("micromamba"), "info"], env=environment, text=True)
    assert f"__cuda={cuda}=" in info
