"""A Lightning job of three ranks, of which the first starts the others. All idle in their first step."""

import pytorch_lightning as lightning
import torch
from pytorch_lightning.plugins.environments import LightningEnvironment
from worker import idle, report, take_gpu


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch):
        take_gpu()
        report("worker" if self.global_rank else "parent")
        idle()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


# Left to guess its environment, Lightning starts MPI if mpi4py is installed, and that listens on a port.
trainer = lightning.Trainer(
    accelerator="cpu", devices=3, strategy="ddp", plugins=LightningEnvironment(), barebones=True, max_steps=1
)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.zeros(6, 1)))
