"""The three models in PyTorch, with the same first weights as in JAX."""

import itertools

import torch
from torch import Tensor, nn
from torch.nn import functional

from bench.accelerator.works import (
    CLASSES,
    DECAY,
    LOGIT_SCALE,
    MOMENTUM,
    NORM_EPSILON,
    WORKS,
    Sizes,
    Terms,
    first_weights,
    resnet_channels,
)


class MLP(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        shapes = itertools.pairwise((784, sizes.width, 2 * sizes.width, CLASSES))
        self.layers = nn.ModuleList(nn.Linear(*shape) for shape in shapes)

    def forward(self, images: Tensor) -> Tensor:
        x = images.flatten(1) / 128 - 1
        for number, layer in enumerate(self.layers):
            x = layer(x.relu() if number else x)
        return x


class ResNet(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        channels = resnet_channels(sizes)
        self.convolutions = nn.ModuleList(nn.Conv2d(*pair, 3, padding=1, bias=False) for pair in channels)
        self.norms = nn.ModuleList(nn.BatchNorm2d(size, NORM_EPSILON) for _, size in channels)
        self.head = nn.Linear(channels[-1][1], CLASSES, bias=False)

    def forward(self, images: Tensor) -> Tensor:
        def layer(number: int, x: Tensor) -> Tensor:
            return self.norms[number](self.convolutions[number](x)).relu()

        # The images have their channels last in memory, as tensor cores want, and permute keeps that.
        x = functional.max_pool2d(layer(1, layer(0, images.permute(0, 3, 1, 2) / 128 - 1)), 2)
        x = x + layer(3, layer(2, x))
        x = functional.max_pool2d(layer(5, functional.max_pool2d(layer(4, x), 2)), 2)
        x = x + layer(7, layer(6, x))
        return self.head(functional.max_pool2d(x, 4).flatten(1)) * LOGIT_SCALE


class Block(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        width, self.heads = sizes.width, sizes.heads
        self.before_attention = nn.LayerNorm(width, NORM_EPSILON)
        self.project = nn.Linear(width, 3 * width, bias=False)
        self.merge = nn.Linear(width, width, bias=False)
        self.before_mlp = nn.LayerNorm(width, NORM_EPSILON)
        self.widen = nn.Linear(width, 4 * width, bias=False)
        self.narrow = nn.Linear(4 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        heads = (
            self.project(self.before_attention(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        )
        attended = functional.scaled_dot_product_attention(*heads.unbind(), is_causal=True)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        return x + self.narrow(functional.gelu(self.widen(self.before_mlp(x)), approximate="tanh"))


class Transformer(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.words = nn.Parameter(torch.empty(sizes.vocabulary, sizes.width))
        self.positions = nn.Parameter(torch.empty(sizes.length, sizes.width))
        self.blocks = nn.Sequential(*(Block(sizes) for _ in range(sizes.layers)))
        self.before_head = nn.LayerNorm(sizes.width, NORM_EPSILON)
        self.head = nn.Linear(sizes.width, sizes.vocabulary, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        x = functional.embedding(tokens, self.words) + self.positions
        return self.head(self.before_head(self.blocks(x)))


def first_model(terms: Terms, device: torch.device) -> nn.Module:
    model = {"mlp": MLP, "resnet": ResNet, "transformer": Transformer}[terms.work](terms.sizes)
    weights = first_weights(terms)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            value = weights[name]
            if name.endswith(".weight"):
                value = value.transpose(3, 2, 0, 1) if value.ndim == 4 else value.T
            parameter.copy_(torch.from_numpy(value))
    return model.to(device, memory_format=torch.channels_last)


def optimizer(terms: Terms, model: nn.Module) -> torch.optim.Optimizer:
    rate, parameters = WORKS[terms.work].rate, model.parameters()
    if terms.work == "transformer":
        return torch.optim.AdamW(parameters, rate, weight_decay=DECAY, fused=True)
    momentum = MOMENTUM if terms.work == "resnet" else 0
    return torch.optim.SGD(parameters, rate, momentum, nesterov=momentum > 0, fused=True)
