"""A user's script: a line fitted in padded steps. Arguments: STEPS SECONDS_PER_STEP [anything else]."""

import json
import os
import sys
import time
from pathlib import Path

import torch

import easgd

print("arguments", json.dumps(sys.argv[1:]))
print("easgd", easgd.__file__, "pid", os.getpid(), "files", sorted(map(str, Path().rglob("*.txt"))))
torch.manual_seed(0)
inputs = torch.randn(256, 8)
model = torch.nn.Linear(8, 1)
optimizer = easgd.EASGD(model.parameters(), lr=0.05, rule="streaming", model=model)
sampler = easgd.ElasticSampler(optimizer, len(inputs), batch_size=16, steps=int(sys.argv[1]))
while not sampler.finished:
    for rows in sampler:
        optimizer.zero_grad()
        (model(inputs[rows]) - inputs[rows].sum(dim=1, keepdim=True)).square().mean().backward()
        optimizer.step()
        time.sleep(float(sys.argv[2]))
print("the script has ended")
assert "--fail-afterwards" not in sys.argv, "the upload has failed"
