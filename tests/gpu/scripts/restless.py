"""Changes tensors under other names, on the main thread and on another, and answers each line with its steps."""

import functools
import json
import select
import sys
import threading

import torch

nets = [torch.nn.Sequential(*[torch.nn.Linear(64, 64) for _ in range(6)]).cuda() for _ in range(2)]
# With this, the little that is in flight is never enough to set off the slower search.
ballast = torch.empty(1 << 28, device="cuda")
kept, steps = [None, None], [0, 0]
put, bump, cut, point = functools.partial(setattr), torch.Tensor.add_, torch.Tensor.detach_, torch.Tensor.set_
run = torch.autograd.Variable._execution_engine.run_backward


def step(which):
    net = nets[which]
    loss = net(torch.ones(8, 64, device="cuda")).sin().sum()
    run((loss,), (torch.ones_like(loss),), False, False, (), allow_unreachable=True, accumulate_grad=True)
    for weight in net.parameters():
        put(weight, "grad", torch.zeros_like(weight))
        put(weight, "grad", None)
        put(weight, "data", weight.detach().clone())
        kept[which] = weight.sin()
        bump(kept[which], 1)
        cut(kept[which])
        point(kept[which], torch.ones(99, device="cuda"))
    steps[which] += 1


def for_ever():
    while True:
        step(1)


step(0)
if sys.argv[1] == "both":
    threading.Thread(target=for_ever, daemon=True).start()
print("{}", flush=True)
while True:
    step(0)
    if select.select([sys.stdin], [], [], 0)[0]:
        sys.stdin.readline()
        print(json.dumps(steps), flush=True)
