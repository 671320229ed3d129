"""Leaks that need only Python and PyTorch. `judge` runs each body as a script, with the names that it lacks."""

from judge import leak


@leak(["net.*.seen_inputs"], "collection")
def a_hook_keeps_each_layers_inputs():
    net = nn.Sequential(nn.Linear(256, 256), nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256))).to(
        DEVICE
    )
    layers = [layer for layer in net.modules() if isinstance(layer, nn.Linear)]
    for layer in layers:
        layer.seen_inputs = []
        layer.register_forward_hook(lambda layer, inputs, _: layer.seen_inputs.append(inputs[0].detach()))
    for _ in range(4):
        net(block(4).view(-1, 256))
    look()
    for layer in layers:
        layer.seen_inputs.clear()


@leak(["atexit → Saver.save.__self__.state"], "atexit")
def a_bound_method_is_given_to_atexit():
    import atexit
    import weakref

    class Saver:
        def save(self):
            pass

    saver = Saver()
    saver.state = block(40)
    atexit.register(saver.save)
    saver = weakref.ref(saver)
    look()
    atexit.unregister(saver().save)


@leak(["grid"], "model", "weights")
def models_are_in_a_numpy_array():
    import numpy

    grid = numpy.empty((2, 2), dtype=object)
    for place in numpy.ndindex(2, 2):
        grid[place] = nn.Linear(2048, 1024, device=DEVICE)
    look()
    del grid


@leak(["a tensor whose .grad refers back to it"], "gradient_cycle")
def backward_creates_a_graph_on_a_local_leaf():
    import warnings
    import weakref

    warnings.simplefilter("ignore")
    leaves = []

    def penalty():
        leaf = block(32).requires_grad_()
        (leaf * leaf).sum().backward(create_graph=True)
        leaves.append(weakref.ref(leaf))

    for _ in range(6):
        penalty()
    look()
    for leaf in leaves:
        leaf().grad = None


@leak(["out"], "activations", "activations")
def paused_after_a_forward_pass():
    net = nn.Sequential(*[layer for _ in range(4) for layer in (nn.Linear(128, 128), nn.GELU())]).to(DEVICE)
    out = net(block(8).view(-1, 128))
    look()
    del out


@leak(["model", "optimizer", "scheduler.optimizer"], "model", "optimizer")
def a_model_and_all_that_trains_it():
    model = nn.Linear(2048, 2048, device=DEVICE)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    model(block(1).view(-1, 2048)).sum().backward()
    optimizer.step()
    look()
    del model, optimizer, scheduler


@leak(["matrices"], "collection")
def sparse_tensors_of_each_layout():
    dense = torch.ones(1024, 1024, device=DEVICE)
    matrices = [dense.to_sparse(), dense.to_sparse_csr(), dense.to_sparse_csc()]
    del dense
    look()
    del matrices


@leak(["ragged"], "variable")
def a_nested_tensor():
    ragged = torch.nested.nested_tensor([block(16), block(24)], layout=torch.jagged)
    look()
    del ragged


@leak(["capsule"], "variable", only_on="cuda")
def a_tensor_is_lent_by_dlpack():
    capsule = torch.utils.dlpack.to_dlpack(block(40))
    look()
    del capsule


@leak(None, "garbage")
def a_cycle_waits_for_the_collector():
    import gc

    class Job:
        def __init__(self):
            self.net = nn.Linear(2048, 2048, device=DEVICE)
            self.net(block(1).view(-1, 2048)).sum().backward()
            self.on_done = self.__init__

    gc.collect()
    gc.disable()
    Job()
    look(collect=False)


@leak(['<callback install.<locals>.handler held by C code> → handler() closure "snapshot"'], "c_code")
def a_signal_handler_has_a_closure():
    import signal

    def install(snapshot):
        def handler(*_):
            return snapshot

        signal.signal(signal.SIGUSR1, handler)

    install(block(40))
    look()
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)


@leak(['json.dumps → wrapper() closure "calls"'], "variable")
def a_librarys_function_has_a_closure():
    import json

    def traced(function):
        calls = [block(40)]

        def wrapper(*arguments, **keywords):
            return calls and function(*arguments, **keywords)

        return wrapper

    original = json.dumps
    json.dumps = traced(original)
    look()
    json.dumps = original


@leak(["local.scratch"], "variable")
def a_thread_local_has_a_buffer():
    import threading

    local = threading.local()
    local.scratch = block(40)
    look()
    del local.scratch


@leak(["results.queue"], "collection")
def nobody_reads_a_queue():
    import queue

    results = queue.Queue()
    for step in range(5):
        results.put((step, block(8)))
    look()
    results.queue.clear()


@leak(["replay[*].state", "replay[*].following"], "collection")
def a_replay_buffer_of_records():
    import collections
    import dataclasses

    @dataclasses.dataclass
    class Transition:
        state: object
        following: object
        reward: float

    replay = collections.deque(Transition(block(1 / 64), block(1 / 64), 0.0) for _ in range(1500))
    look()
    replay.clear()


@leak(["features"], "collection")
def a_hooks_closure_fills_a_dict():
    def watch(net, into):
        for name, layer in net.named_children():
            layer.register_forward_hook(
                lambda _, __, out, name=name: into.setdefault(name, []).append(out.detach())
            )

    net, features = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)).to(DEVICE), {}
    watch(net, features)
    for _ in range(3):
        net(block(8).view(-1, 64))
    look()
    features.clear()


@leak(["loss"], "activations", "activations")
def checkpointing_keeps_each_segments_input():
    from torch.utils.checkpoint import checkpoint

    def forward(x):
        for layer in net:
            x = checkpoint(layer, x, use_reentrant=False)
        return x.sum()

    net = nn.Sequential(*[nn.Sequential(nn.Linear(64, 64), nn.GELU()) for _ in range(5)]).to(DEVICE)
    loss = forward(block(8).view(-1, 64))
    look()
    del loss


@leak(["losses"], "stored_graphs", "activations")
def validation_losses_are_stored():
    net = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1)).to(DEVICE)
    losses = [net(block(4).view(-1, 64)).mean() for _ in range(6)]
    look()
    losses = [loss.item() for loss in losses]


@leak(["optimizer"], "model", "optimizer")
def the_optimizer_outlives_its_model():
    model = nn.Linear(2048, 2048, device=DEVICE)
    optimizer = torch.optim.Adam(model.parameters())
    model(block(1).view(-1, 2048)).sum().backward()
    optimizer.step()
    del model
    look()
    del optimizer


@leak(["net.hidden"], "activations", "activations")
def a_hidden_state_is_never_detached():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.hidden = nn.RNNCell(64, 64), None

        def forward(self, x):
            self.hidden = self.cell(x, self.hidden)

    net = Net().to(DEVICE)
    for _ in range(40):
        net(block(1).view(-1, 64))
    look()
    net.hidden = net.hidden.detach()


@leak(["history['loss']"], "stored_graphs", "activations")
def a_loss_is_moved_to_the_cpu_with_its_graph():
    net, history = nn.Sequential(nn.Linear(64, 64), nn.Tanh()).to(DEVICE), {"loss": [], "step": []}
    for step in range(6):
        history["loss"].append(net(block(4).view(-1, 64)).mean().cpu())
        history["step"].append(step)
    look()
    history["loss"] = [loss.item() for loss in history["loss"]]


@leak(["futures[*]._result"], "collection")
def finished_futures_keep_their_results():
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1) as pool:
        futures = [pool.submit(block, 8) for _ in range(6)]
    look()
    futures.clear()


@leak(["best"], "model", "weights")
def every_best_model_is_copied():
    import copy

    model = nn.Sequential(nn.Linear(1024, 1024), nn.Linear(1024, 1024)).to(DEVICE)
    best = [copy.deepcopy(model) for _ in range(5)]
    look()
    best.clear()
