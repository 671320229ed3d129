"""Objects that hold stand-in tensors, for the tests of `holders`."""

import torch
from antics import MIB
from torch import Tensor


class Box:
    def __init__(self, **fields):
        vars(self).update(fields)


class Net(torch.nn.Module):
    def __init__(self, **parameters):
        self._parameters = parameters


class Adam(Box, torch.optim.Optimizer):
    pass


def three_lists():
    """Two models of 50 MiB, their optimizers with 100 MiB of state each, and their schedulers."""
    nets = [Net(weight=Tensor(40 * MIB), bias=Tensor(10 * MIB)) for _ in range(2)]
    optimizers = [Adam(param_groups=[*net._parameters.values()], state=[Tensor(100 * MIB)]) for net in nets]
    return nets, optimizers, [Box(optimizer=optimizer) for optimizer in optimizers]
