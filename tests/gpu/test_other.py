"""The native part: other memory by library for any program, its remedies, its reports, and that it harms nothing."""

import concurrent.futures
import json
import os
import signal
import struct
import subprocess
import sys

import pytest
from harness import (
    EXPANDABLE,
    MIB,
    PRELUDE,
    PUPPET,
    SCRIPTS,
    VRAMSCOPE,
    Job,
    document,
    entry,
    mib,
    native_program,
    smi_used,
    vramscope,
    wait_for,
)

GROUP = """
import torch.distributed as dist
x = torch.ones(1024, 1024, device="cuda")
dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
dist.all_reduce(x)
"""
LIBRARIES = """
torch.nn.Conv2d(3, 8, 3).cuda()(torch.ones(2, 3, 64, 64, device="cuda")).sum().backward()
[torch.fft.rfft(torch.ones(length, device="cuda")) for length in range(100_001, 100_009)]
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    for _ in range(2000): x = x + 1
graph.replay(); x @ x; torch.cuda.synchronize()
"""


def other(pid):
    report = document("holders", pid)
    assert report["other"] is not None, report["other_unknown_reason"]
    return report["other"]


def size(parts, library, what="buffers"):
    return sum(part["bytes"] for part in parts if (part["library"], part["what"]) == (library, what))


def check_sum(pid, measured):
    """The rows, and the allocator's pool if there is one, against nvidia-smi."""
    parts, memory, used = other(pid), entry(pid)["memory"], smi_used()[pid]
    pool = 0 if memory["cached"] is None else memory["live"] + memory["cached"]
    unknown, total = size(parts, None, "unknown"), pool + sum(part["bytes"] for part in parts)
    measured(f"{mib(total)} of {mib(used)}, {mib(unknown)} unknown\n{vramscope('holders', pid)}")
    assert abs(total - used) <= 4 * MIB and unknown < 0.02 * (used - pool)
    return parts


def native(start, runtime="static", attached=True):
    prefix = [VRAMSCOPE, "run", "--"] if attached else []
    return start(Job([*prefix, native_program(runtime)], {}))


def ask(job, command):
    job.tell(command)
    return job.read()


def growth(pid, step):
    """The part that grows most while `step` is taken again and again, and what `holders` prints."""
    with concurrent.futures.ThreadPoolExecutor() as pool:
        reports = [pool.submit(each, "holders", pid, "--growth", 5) for each in (document, vramscope)]
        for _ in range(8):
            concurrent.futures.wait(reports, 0.5)
            step()
    report = reports[0].result()
    assert report["other"], report["other_unknown_reason"]
    return report["other"][0], " ".join(reports[1].result().split())


@pytest.mark.parametrize("allocator", ["native", "expandable", "async", "ours"])
def test_pytorch_adds_up_with_nccl_cudnn_cufft_and_graphs(start, measured, allocator):
    settings = {"expandable": EXPANDABLE, "async": {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}}
    flags = ["--allocator"] if allocator == "ours" else []
    job = start(
        Job([VRAMSCOPE, "run", *flags, "--", sys.executable, str(PUPPET)], settings.get(allocator, {}))
    )
    job(PRELUDE + GROUP + LIBRARIES)
    parts = check_sum(job.pid, measured)
    assert all(size(parts, library) > 0 for library in ("NCCL", "cuFFT", "cuBLAS"))
    assert size(parts, "CUDA", "context") > 0 and size(parts, "cuDNN", "streams") > 0
    assert size(parts, "PyTorch") == 0


@pytest.mark.parametrize(
    "code",
    [
        "import jax.numpy as np; x = np.ones((1024, 1024)); np.fft.fft(x @ x).block_until_ready()",
        "import cupy; x = cupy.ones((4096, 1024)); y = cupy.fft.fft(x.T @ x); cupy.cuda.Device().synchronize()",
        "from numba import cuda; x = cuda.device_array(1 << 24)",
    ],
    ids=["jax", "cupy", "numba"],
)
def test_other_frameworks_add_up(start, measured, code):
    job = start(PUPPET, environment={"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.02"})
    job(code + "; None")
    parts = check_sum(job.pid, measured)
    assert size(parts, "JAX") + size(parts, "CuPy") <= 4 * MIB
    if "numba" in code:
        assert size(parts, "numba") == entry(job.pid)["memory"]["live"] == 128 * MIB


def test_both_sides_of_a_shared_tensor_add_up(puppet, measured):
    owner, user = puppet(), puppet()
    handle = owner(
        "import pickle; x = block(512 * MIB); pickle.dumps(torch.multiprocessing.reductions.reduce_tensor(x)).hex()"
    )
    user(
        f"import pickle; build, arguments = pickle.loads(bytes.fromhex({handle!r})); y = build(*arguments); y.fill_(1).max().item()"
    )
    for job in (owner, user):
        check_sum(job.pid, measured)


@pytest.mark.parametrize("runtime", ["static", "shared"])
def test_a_cpp_programs_frames_handles_and_stacks_are_named_and_freed(start, measured, runtime):
    job = native(start, runtime)
    ask(job, "frame 32")
    part, _ = growth(job.pid, lambda: ask(job, "frame 32"))
    assert (part["library"], part["place"]["function"]) == (f"native-{runtime}", "video::keep_frame")
    part, text = growth(job.pid, lambda: ask(job, "session 0"))
    assert (part["library"], part["place"]["function"]) == (
        "cuBLAS",
        "open_session",
    ) and "cublasDestroy" in text
    ask(job, "deep 1000")
    parts, memory = check_sum(job.pid, measured), entry(job.pid)["memory"]
    assert (memory["live"], memory["cached"]) == (9 * 32 * MIB, None)
    assert "cudaLimitStackSize" in vramscope("holders", job.pid)
    ask(job, "limit 1024")
    before = smi_used()[job.pid]
    assert size(other(job.pid), "CUDA", "stacks") < size(parts, "CUDA", "stacks") / 2
    ask(job, "free 0")
    assert before - smi_used()[job.pid] == memory["live"] + size(parts, "cuBLAS")


def write_model(path, width=1024, layers=4, vocabulary=8192):
    """A Llama of zeros, as GGUF."""
    text = lambda word: struct.pack("<Q", len(word)) + word.encode()  # noqa: E731
    numbers = {
        "context_length": 4096,
        "embedding_length": width,
        "block_count": layers,
        "vocab_size": vocabulary,
    }
    numbers.update({"feed_forward_length": 4 * width, "attention.head_count": 8})
    fields = [text(f"llama.{name}") + struct.pack("<II", 4, value) for name, value in numbers.items()]
    fields.append(text("llama.attention.layer_norm_rms_epsilon") + struct.pack("<If", 6, 1e-5))
    fields += [
        text(name) + struct.pack("<I", 8) + text(value)
        for name, value in [("general.architecture", "llama"), ("tokenizer.ggml.model", "none")]
    ]
    shapes = {"token_embd": [width, vocabulary], "output_norm": [width], "output": [width, vocabulary]}
    layer = {f"attn_{name}": [width, width] for name in ("q", "k", "v", "output")}
    layer.update(
        attn_norm=[width],
        ffn_norm=[width],
        ffn_gate=[width, 4 * width],
        ffn_up=[width, 4 * width],
        ffn_down=[4 * width, width],
    )
    shapes.update(
        {f"blk.{number}.{name}": shape for number in range(layers) for name, shape in layer.items()}
    )
    head, offset = b"GGUF" + struct.pack("<IQQ", 3, len(shapes), len(fields)) + b"".join(fields), 0
    for name, shape in shapes.items():
        head += text(f"{name}.weight") + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, 0, offset)
        offset += 4 * shape[0] * (shape[1] if shape[1:] else 1)
    path.write_bytes(head)
    os.truncate(path, len(head) + 32 + offset)


def test_llama_cpp_adds_up_and_its_model_and_cache_are_named(start, measured, tmp_path):
    write_model(tmp_path / "model.gguf")
    command = [
        "llama-bench",
        "-m",
        str(tmp_path / "model.gguf"),
        "-ngl",
        "99",
        "-p",
        "2048",
        "-n",
        "0",
        "-r",
        "100000",
    ]
    job = start(Job([VRAMSCOPE, "run", "--", *command], {}))
    wait_for(lambda: job.process.poll() or (job.pid in smi_used() and size(other(job.pid), "cuBLAS") > 0))
    job.process.send_signal(signal.SIGSTOP)
    places = json.dumps([part["place"] for part in check_sum(job.pid, measured)])
    assert "llama_model::load_tensors" in places and "llama_kv_cache" in places


LEAKS = {
    "NCCL": (
        GROUP + "groups = []",
        "groups.append(dist.new_group()); dist.all_reduce(x, group=groups[-1])",
        "destroy_process_group(group)",
        "for group in groups: dist.destroy_process_group(group)",
    ),
    "cuFFT": (
        "lengths = iter(range(100_001, 200_000, 2)); block(1).fill_(1)",
        "for _ in range(8): torch.fft.rfft(torch.ones(next(lengths), device='cuda'))",
        "torch.backends.cuda.cufft_plan_cache.max_size = 4",
        "torch.backends.cuda.cufft_plan_cache.max_size = 4",
    ),
    "cuFFT under CuPy": (
        "import cupy; lengths = iter(range(1_000_001, 2_000_000, 2)); cupy.ones(1)",
        "for _ in range(2): cupy.fft.rfft(cupy.ones(next(lengths)))",
        "cupy.fft.config.get_plan_cache().set_size(4)",
        "cupy.fft.config.get_plan_cache().set_size(4)",
    ),
    "numba": (
        "import numba.cuda; kept = [numba.cuda.device_array(1)]",
        "kept.append(numba.cuda.device_array(1 << 23))",
        "numba.cuda.current_context().memory_manager.deallocations.clear()",
        "del kept[1:]; numba.cuda.current_context().memory_manager.deallocations.clear()",
    ),
}


@pytest.mark.parametrize("name", LEAKS)
def test_a_leak_is_named_with_its_line_and_its_remedy_frees_it(start, measured, name):
    setup, step, advice, remedy = LEAKS[name]
    job = start(PUPPET)
    job((PRELUDE if name in ("NCCL", "cuFFT") else "") + setup + "\nNone")
    part, text = growth(job.pid, lambda: job(f"\n\n{step}"))
    assert (part["library"], part["place"]["file"], part["place"]["line"]) == (
        name.split()[0],
        str(PUPPET),
        3,
    )
    assert advice in text, text
    is_it = lambda each: (each["library"], each["place"]) == (part["library"], part["place"])  # noqa: E731
    held, before = sum(each["bytes"] for each in other(job.pid) if is_it(each)), smi_used()[job.pid]
    job(remedy)
    freed = before - smi_used()[job.pid]
    measured(f"the row had {mib(held)}, and the remedy freed {mib(freed)}")
    assert freed >= (0.6 if "CuPy" in name else 0.85) * held


@pytest.mark.parametrize(
    "call", ["cuda.mem_get_info()", "ones(8).pin_memory()", "cuda.synchronize(0)", "zeros(1, device=0)"]
)
def test_the_line_that_made_a_context_is_exact(start, tmp_path, call):
    script = tmp_path / "careless.py"
    script.write_text(f"import torch\n\ntorch.{call}\nprint(1, flush=True)\ninput()\n")
    job = start(script)
    job.read()
    (context,) = [part for part in other(job.pid) if part["what"] == "context"]
    assert context["place"] == {
        "file": str(script),
        "line": 3,
        "function": "<module>",
        "source": f"torch.{call}",
    }


@pytest.mark.parametrize(
    ("ending", "status", "fatal"), [("exit 3", 3, True), ("throw 0", -6, True), ("exit 0", 0, False)]
)
def test_a_cpp_program_leaves_a_report_if_it_dies_of_a_refusal(start, measured, ending, status, fatal):
    job = native(start)
    assert (ask(job, "frame 512"), ask(job, "frame 500000")) == (1, 0)
    job.tell(ending)
    assert job.process.wait() == status
    reports = [each for each in document("oom")["reports"] if each["pid"] == job.pid]
    assert [(each["fatal"], each["requested"], each["memory"]["live"]) for each in reports] == [
        (True, 500_000 * MIB, 512 * MIB)
    ] * fatal
    measured(vramscope("oom", job.pid, code=None))


def test_profilers_see_their_kernels(puppet):
    job = puppet()
    code = "with torch.profiler.profile() as run: block(MIB).fill_(1); torch.cuda.synchronize()\n"
    assert job(code + "sum(event.device_type.name == 'CUDA' for event in run.events())") > 0
    assert size(other(job.pid), "CUDA", "context") > 0


@pytest.mark.parametrize("is_outside", [True, False])
@pytest.mark.parametrize(
    ("tool", "mark"), [(["ncu", "--clock-control", "none"], "stir"), (["compute-sanitizer"], "0 errors")]
)
def test_nvidias_tools_work_on_either_side_of_run(tool, mark, is_outside):
    run = [VRAMSCOPE, "run", "--"]
    command = [*(tool + run if is_outside else run + tool), native_program("static")]
    done = subprocess.run(command, input="churn 1\n", capture_output=True, text=True)
    assert done.returncode == 0 and mark in done.stdout and '"is_right": true' in done.stdout, done


def test_200_late_attaches_change_no_result(start, measured, tmp_path):
    def attach(pid):
        assert document("attach", pid, "--yes", "--timeout", 30)["results"][0]["native"]

    def of_native(_):
        job = native(start, attached=False)
        ask(job, "frame 32")
        job.tell("churn 0")
        attach(job.pid)
        answer = ask(job, "frame 64")
        assert job.read() == 1 and answer["is_right"] and size(other(job.pid), "native-static") == 64 * MIB
        job.end()

    def of_training(count):
        trainer = start(SCRIPTS / "forking_trainer.py", tmp_path, attached=False)
        runs = []
        for _ in range(count):
            attach(pid := ask(trainer, "0"))
            (tmp_path / str(pid)).touch()
            runs.append(trainer.read())
        ask(trainer, str(max(map(len, runs))))
        alone = trainer.read()
        assert all(run == alone[: len(run)] for run in runs)

    with concurrent.futures.ThreadPoolExecutor(10) as pool:
        tasks = [pool.submit(of_training, 10) for _ in range(5)] + [
            pool.submit(of_native, each) for each in range(150)
        ]
    measured(
        f"{len([task.result() for task in tasks]) - 5} during a native program's allocations, and 50 during training"
    )
