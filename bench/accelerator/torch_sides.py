"""Training in PyTorch: eagerly from a DataLoader, and compiled with no loader."""

import functools
import itertools
import os
import random
import time
import traceback
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset

from bench.accelerator import torch_models
from bench.accelerator.works import Columns, Epochs, Terms, augmented, inputs_and_targets, ready_batches
from bench.inputs import HOLE, PAD, SIDE

MOST_WORKERS, TRIAL_SECONDS = 12, 1


def obstacle(terms: Terms) -> str | None:
    """Why these sides cannot run. Timing a CPU against an accelerator would tell nothing."""
    if terms.platform == "cpu" or (terms.platform == "gpu" and torch.cuda.is_available()):
        return None
    return f"PyTorch {torch.__version__} cannot use this {terms.platform.upper()}"


class _Training:
    """A model, its optimiser and its loop, which waits for the device only at an epoch's end."""

    def __init__(self, terms: Terms, columns: Columns, compiles: bool) -> None:
        torch.manual_seed(0)
        torch.set_float32_matmul_precision("high")  # TF32, which is JAX's default
        torch.backends.cudnn.benchmark = True  # XLA too times the convolution algorithms
        self.terms, self.compiles = terms, False
        self.device = torch.device("cuda" if terms.platform == "gpu" else "cpu")
        self.model = torch_models.first_model(terms, self.device)
        self.optimizer = torch_models.optimizer(terms, self.model)
        self.score, self.remarks = self._score, {}
        stacked = [torch.from_numpy(each).to(self.device) for each in ready_batches(terms, columns)]
        self.ready = functools.partial(self.epoch, list(zip(*stacked, strict=True)))
        if compiles:
            self._compile([each[0] for each in stacked])

    def _compile(self, batch: list[Tensor]) -> None:
        """Stays eager, and says so, where that fails: it needs Triton, a C compiler and a recent GPU."""
        try:
            # "reduce-overhead" replays CUDA graphs. "max-autotune" would take minutes to compile.
            score = torch.compile(self._score, mode="reduce-overhead", fullgraph=True, dynamic=False)
            for _ in ("warm up", "record", "replay"):
                torch.compiler.cudagraph_mark_step_begin()
                score(*batch)[0].backward()
                self.optimizer.zero_grad()
            self.score, self.compiles = score, True
        except Exception as error:
            self.optimizer.zero_grad()
            remark = f"**eager, since torch.compile raised {type(error).__name__}**"
            self.remarks = {"remark": remark, "log": traceback.format_exc()[-4000:]}

    def _score(self, *batch: Tensor) -> tuple[Tensor, Tensor]:
        """The loss, and the figures to add up."""
        x, y = inputs_and_targets(*batch)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.terms.dtype == "bfloat16"):
            logits = self.model(x)
        loss = functional.cross_entropy(logits.flatten(0, -2).float(), y.flatten().long())
        accuracy = [] if self.terms.work == "transformer" else [(logits.argmax(-1) == y).float().mean()]
        return loss, torch.stack([loss.detach(), *accuracy])

    def epoch(self, batches: Iterable[Columns]) -> float:
        totals, steps = torch.zeros(2, device=self.device), 0
        for batch in batches:
            if self.compiles:
                torch.compiler.cudagraph_mark_step_begin()
            loss, figures = self.score(*(each.to(self.device, non_blocking=True) for each in batch))
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()  # before the next replay overwrites the gradients
            totals += figures.detach()
            steps += 1
        return totals[0].item() / steps

    def facts(self) -> dict[str, Any]:
        facts: dict[str, Any] = {"version": f"PyTorch {torch.__version__}", **self.remarks}
        if self.device.type == "cuda":
            facts["device"], facts["cuDNN"] = torch.cuda.get_device_name(), torch.backends.cudnn.version()
            facts["device peak MB"] = torch.cuda.max_memory_allocated() / 1e6
        return facts


class Examples(Dataset):
    """One example at a time, in NumPy, which is quicker at this size than torchvision's transforms."""

    def __init__(self, columns: Columns, augments: bool) -> None:
        self.columns, self.augments = [np.asarray(each) for each in columns], augments

    def __len__(self) -> int:
        return len(self.columns[0])

    def __getitem__(self, index: int) -> Columns:
        first, *rest = (each[index] for each in self.columns)
        if not self.augments:
            return first.copy(), *rest
        top, left, row, column = map(random.randrange, (2 * PAD + 1, 2 * PAD + 1, SIDE, SIDE))
        padded = np.zeros((SIDE + 2 * PAD, SIDE + 2 * PAD, 3), np.uint8)
        padded[PAD:-PAD, PAD:-PAD] = first[:, ::-1] if random.getrandbits(1) else first
        image, half = padded[top : top + SIDE, left : left + SIDE], HOLE // 2
        image[max(row - half, 0) : row + half, max(column - half, 0) : column + half] = 0
        return image, *rest


def with_loader(terms: Terms, columns: Columns) -> Epochs:
    training, examples = _Training(terms, columns, compiles=False), Examples(columns, terms.work == "resnet")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

    def loader(workers: int) -> DataLoader:
        options = {"pin_memory": terms.platform == "gpu", "persistent_workers": workers > 0}
        return DataLoader(examples, terms.sizes.batch, shuffle=True, num_workers=workers, **options)

    def trial(loader: DataLoader) -> float:
        """The seconds for a step, once the workers have started."""
        batches, steps = iter(loader), itertools.count()
        training.epoch([next(batches)])
        started = time.perf_counter()
        ends = started + TRIAL_SECONDS
        training.epoch(itertools.takewhile(lambda _: not next(steps) or time.perf_counter() < ends, batches))
        return (time.perf_counter() - started) / next(steps)

    @functools.cache
    def best() -> DataLoader:
        """Workers cost more than they save where examples are cheap, so both ways are tried."""
        return min(map(loader, (0, min(max(cores - 1, 1), MOST_WORKERS))), key=trial)

    return Epochs(
        lambda: training.epoch(best()),
        training.ready,
        lambda: training.facts() | {"workers": best().num_workers},
    )


def compiled(terms: Terms, columns: Columns) -> Epochs:
    training, sizes = _Training(terms, columns, compiles=True), terms.sizes
    device, count = training.device, len(columns[0])

    def from_host() -> Iterator[Columns]:
        for rows in torch.randperm(count).view(-1, sizes.batch).numpy():
            tokens = torch.from_numpy(np.asarray(columns[0])[rows])
            yield (tokens.pin_memory() if device.type == "cuda" else tokens,)

    if terms.work == "transformer":
        return Epochs(lambda: training.epoch(from_host()), training.ready, training.facts)
    images, labels = (torch.from_numpy(each).to(device) for each in columns)
    augment = torch.compile(augmented, dynamic=False) if training.compiles else augmented
    pixels = torch.arange(SIDE, device=device)[None]

    def from_device() -> Iterator[Columns]:
        """The whole epoch is gathered at once, so that a step launches nothing for its input."""
        order = torch.randperm(count, device=device)
        if terms.work == "resnet":
            shuffled = augment(images, order, torch.randint(2**30, (5, count, 1), device=device), pixels)
        else:
            shuffled = images[order]
        return zip(shuffled.split(sizes.batch), labels[order].split(sizes.batch), strict=True)

    return Epochs(lambda: training.epoch(from_device()), training.ready, training.facts)
