"""The demo's training job: a transformer on batches of changing length."""

import itertools
import random

import torch

layer = torch.nn.TransformerEncoderLayer(2048, 16, 8192, batch_first=True)
model = torch.nn.TransformerEncoder(layer, 14).cuda()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
random.seed(1)
for step in itertools.count():
    batch = torch.randn(16, random.randrange(128, min(256 + 2 * step, 704)), 2048, device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(batch).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    loss.item()
