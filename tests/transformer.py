"""A small decoder, on kgraph's kernels or on PyTorch's own. Its MLP is a user's kernel."""

from functools import cache

import torch
from programs import gated_product
from torch import nn
from torch.nn import functional as F

import kgraph as kg


def gated_backward(dy, x, w1, w2):
    gate, value = kg.matmul(x, w1), kg.matmul(x, w2)
    dgate, dvalue = torch.ops.aten.silu_backward(dy * value, gate), dy * F.silu(gate)
    dx = kg.matmul(dgate, w1.T, residual=kg.matmul(dvalue, w2.T))
    return dx, kg.matmul(x.T, dgate), kg.matmul(x.T, dvalue)


@cache
def gated():
    return kg.torch_op(gated_product(), gated_backward)


class Ours:
    def __init__(self):
        self.gated = gated()

    def linear(self, x, w, residual=None):
        return kg.matmul(x, w, residual=residual)

    def attend(self, q, k, v):
        return kg.attention(q, k, v, causal="bottom_right")

    def append(self, keys, values, k, v, length):
        lengths = torch.full((k.shape[0],), length, dtype=torch.int32, device=k.device)
        kg.append_kv(keys, values, k, v, lengths, check_lengths=False)


class Theirs:
    def gated(self, x, w1, w2):
        return F.silu(x @ w1) * (x @ w2)

    def linear(self, x, w, residual=0):
        return x @ w + residual

    def attend(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1, enable_gqa=True)

    def append(self, keys, values, k, v, length):
        keys[:, :, length : length + k.shape[2]], values[:, :, length : length + k.shape[2]] = k, v


class Transformer(nn.Module):
    """It has two query heads for each head of keys."""

    def __init__(self, kernels, layers, width, depth, words=64, positions=1024):
        super().__init__()
        generator = torch.Generator().manual_seed(0)

        def weights(rows, columns):
            return nn.Parameter((torch.randn(rows, columns, generator=generator) / rows**0.5).bfloat16())

        shapes = {"qkv": (1, 2), "out": (1, 1), "gate": (1, 2), "up": (1, 2), "down": (2, 1)}
        self.kernels, self.heads, self.depth = kernels, width // depth, depth
        self.words, self.places = weights(words, width), weights(positions, width)
        self.layers = nn.ModuleList(
            nn.ParameterDict({name: weights(rows * width, columns * width) for name, (rows, columns) in shapes.items()})
            for _ in range(layers)
        )

    def new_cache(self, batch):
        shape = batch, self.heads // 2, len(self.places), self.depth
        return [(self.words.new_zeros(shape), self.words.new_zeros(shape)) for _ in self.layers]

    def forward(self, tokens, cache=None, past=0):
        (batch, length), kernels, heads = tokens.shape, self.kernels, self.heads
        x = (self.words[tokens] + self.places[past : past + length]).flatten(0, 1)
        for number, w in enumerate(self.layers):
            qkv = kernels.linear(F.rms_norm(x, x.shape[1:]), w["qkv"]).view(batch, length, -1, self.depth)
            q, k, v = qkv.transpose(1, 2).split([heads, heads // 2, heads // 2], 1)
            if cache is not None:
                kernels.append(*cache[number], k, v, past)
                k, v = (held[:, :, : past + length] for held in cache[number])
            x = kernels.linear(kernels.attend(q, k, v).transpose(1, 2).reshape(x.shape), w["out"], x)
            x = kernels.linear(kernels.gated(F.rms_norm(x, x.shape[1:]), w["gate"], w["up"]), w["down"], x)
        return kernels.linear(F.rms_norm(x, x.shape[1:]), self.words.T).view(batch, length, -1)

    def loss(self, tokens):
        return F.cross_entropy(self(tokens[:, :-1]).flatten(0, 1).float(), tokens[:, 1:].flatten())
