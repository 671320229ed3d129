"""Leaks of the kinds that people have reported in public. The inputs are our own. `judge` runs each body as a script."""

from judge import leak


# https://github.com/google/brax/pull/152
@leak(["total"], "summed_graphs", "activations")
def a_running_total_of_losses():
    net, total = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1)).to(DEVICE), 0
    for _ in range(6):
        total += net(block(4).view(-1, 64)).mean()
    look()
    total = total.item()


# https://github.com/ViCCo-Group/thingsvision/pull/150
@leak(["embeddings"], "views")
def the_first_token_pins_every_hidden_state():
    embeddings = [block(8).view(16, 512, -1)[:, 0] for _ in range(6)]
    look()
    embeddings = [each.clone() for each in embeddings]


# https://github.com/huggingface/transformers/pull/45780
@leak(["Encoder.mask"], "lru_cache")
def a_method_is_under_lru_cache():
    import functools

    class Encoder:
        @functools.lru_cache(maxsize=None)  # noqa: B019
        def mask(self, length):
            return block(length)

    for length in range(6, 12):
        Encoder().mask(length)
    look()
    Encoder.mask.cache_clear()


# https://github.com/pytorch/pytorch/issues/27600
@leak(['failures[*] → attempt() local "batch"'], "exception")
def caught_errors_are_kept():
    def attempt():
        small, batch = block(0.01), block(16)
        raise RuntimeError("out of memory")

    failures = []
    for _ in range(3):
        try:
            attempt()
        except RuntimeError as error:
            failures.append(error)
    look()
    failures = list(map(str, failures))


# https://github.com/karpathy/nanoGPT/pull/236
@leak(["checkpoint"], "collection")
def a_checkpoint_is_loaded_onto_the_gpu():
    import io

    model, file = nn.Sequential(nn.Linear(1024, 1024), nn.Linear(1024, 1024)).to(DEVICE), io.BytesIO()
    torch.save({"model": model.state_dict(), "average": block(24)}, file)
    file.seek(0)
    checkpoint = torch.load(file)
    model.load_state_dict(checkpoint["model"])
    look()
    del checkpoint


# https://github.com/bytedance/UNO/issues/64
@leak(["batches"], "variable")
def a_loader_is_cycled():
    import itertools

    batches = itertools.cycle(block(8) for _ in range(6))
    for _ in range(7):
        next(batches)
    look()
    del batches


# https://github.com/lyq133/LIC-HPCM/issues/4
@leak(["meter.sum"], "summed_graphs", "activations")
def an_average_meter_is_given_tensors():
    class Meter:
        sum = 0

        def update(self, value, count):
            self.sum += value * count

    net, meter = nn.Sequential(nn.Linear(64, 64), nn.Tanh()).to(DEVICE), Meter()
    for _ in range(6):
        meter.update(net(block(4).view(-1, 64)).mean(), 16)
    look()
    meter.sum = meter.sum.item()


# https://github.com/jmschrei/tangermeme/pull/84
@leak(["net.*.input"], "collection")
def hooks_are_removed_and_what_they_stored_is_not():
    net = nn.Sequential(*[nn.Linear(64, 64) for _ in range(6)]).to(DEVICE)
    hooks = [
        each.register_forward_pre_hook(lambda layer, x: setattr(layer, "input", x[0].detach()))
        for each in net
    ]
    net(block(8).view(-1, 64))
    for hook in hooks:
        hook.remove()
    look()
    for layer in net:
        del layer.input


# https://github.com/meta-pytorch/torchtune/issues/904
@leak(["trainable"], "lru_cache", "weights")
def each_folds_model_is_a_key_of_a_cache():
    import functools

    @functools.lru_cache
    def trainable(model):
        return dict(model.named_parameters())

    for _ in range(4):
        trainable(nn.Linear(2048, 1024, device=DEVICE))
    look()
    trainable.cache_clear()


# https://github.com/MultimediaTechLab/YOLO/pull/83
@leak(["totals"], "summed_graphs", "activations")
def totals_are_kept_by_name():
    import collections

    net, totals = nn.Sequential(nn.Linear(64, 64), nn.Tanh()).to(DEVICE), collections.defaultdict(float)
    for _ in range(5):
        for name in ("box", "class"):
            totals[name] += net(block(2).view(-1, 64)).mean() * 16
    look()
    totals = {name: total.item() for name, total in totals.items()}


# https://github.com/facebookresearch/ParlAI/pull/2487
@leak(["World.size"], "lru_cache", "weights")
def a_cached_method_keeps_the_last_model():
    import functools

    class World:
        def __init__(self):
            self.model = nn.Linear(4096, 2048, device=DEVICE)

        @functools.lru_cache(maxsize=1)  # noqa: B019
        def size(self):
            return 1

    World().size()
    look()
    World.size.cache_clear()
