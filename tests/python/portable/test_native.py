"""The native part reads Python's frames, whose layout differs in every release."""

import pathlib

from world import MIB, Job, run, within

SOURCE = """import ctypes, threading
def größer(cuda, context, mib):
    cuda.cuCtxSetCurrent(context)
    cuda.cuMemAlloc_v2(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(mib << 20))
def lazily(cuda):
    yield
    {gap}
    yield cuda.cuMemAlloc_v2(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(32 << 20))
def work():
    cuda = ctypes.CDLL("libcuda.so.1")
    cuda.cuInit(0)
    context = ctypes.c_void_p()
    cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    thread = threading.Thread(target=größer, args=(cuda, context, 64))
    thread.start(), thread.join()
    cuda.cuCtxSetCurrent(context)
    list(lazily(cuda))
""".format(gap="\n" * 300)


@within("h100")
def test_a_block_has_its_line_on_a_thread_and_far_down_a_generator():
    pathlib.Path("direct.py").write_text(SOURCE, encoding="utf-8")
    job = Job.attached("sys.path.append(os.getcwd()); import direct")
    job.run("direct.work()")
    parts = run(f"holders {job.pid} --json").json()["other"]
    ours = [each for each in parts if each["what"] == "buffers"]
    found = [(each["bytes"] // MIB, each["place"]["function"], each["place"]["line"]) for each in ours]
    assert found == [(64, "größer", 4), (32, "lazily", 308)], parts
