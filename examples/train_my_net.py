"""Stands in for your own training script: writes my-net.pt for five_lines.py."""

import torch
from sklearn.datasets import load_digits
from torch import nn

torch.manual_seed(0)
digits = load_digits()
small = torch.tensor(digits.images / 16, dtype=torch.float32).unsqueeze(1)
images = nn.functional.interpolate(small, (28, 28), mode="bilinear")
network = nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, 10))
optimizer = torch.optim.Adam(network.parameters(), lr=0.01)
for _ in range(200):
    optimizer.zero_grad()
    nn.functional.cross_entropy(network(images), torch.tensor(digits.target)).backward()
    optimizer.step()
torch.save(network.state_dict(), "my-net.pt")
