"""A model unlike GPT-2, in a module that ranks can import cheaply."""

import torch
from torch import nn


class OddModel(nn.Module):
    """It has a padding id, an untied head with a bias, a long skip connection, and an op with no signature."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(257, 16, padding_idx=ord(" "))
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(2))
        self.head = nn.Linear(16, 257)

    def forward(self, tokens):
        x = first = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x.roll(1, -1))
        return self.head(x + first)


class Scaled(torch.autograd.Function):
    """Its backward is not its derivative."""

    @staticmethod
    def forward(ctx, x, gain):
        ctx.save_for_backward(x, gain)
        return x * gain

    @staticmethod
    def backward(ctx, gradient):
        x, gain = ctx.saved_tensors
        return gradient * gain * (x > 0), 3 * (gradient * x).sum((0, 1))


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-1e-3, 1e-3)


class OwnBackwardModel(OddModel):
    def __init__(self, clips=False):
        super().__init__()
        self.clips, self.gain = clips, nn.Parameter(torch.randn(16))

    def forward(self, tokens):
        x = self.embedding(tokens)
        for layer in self.layers:
            with torch.no_grad():
                size = x.norm(dim=-1, keepdim=True) + 1
            x = Scaled.apply(layer(Clipped.apply(x) if self.clips else x), self.gain)
            x = x / size
        return self.head(x)
