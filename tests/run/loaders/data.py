"""Datasets that the loader tests share."""

import inspect

import torch
from torch.utils.data import Dataset, IterableDataset


class Rows(Dataset):
    """Sample i is `make(i)`. It remembers what was read, in this process."""

    def __init__(self, length, make=lambda i: {"x": torch.zeros(3), "y": i % 2}):
        self.length, self.make, self.reads = length, make, []

    def __len__(self):
        return self.length

    def __getitem__(self, i):
        self.reads.append(i)
        return self.make(i)


class Stream(IterableDataset):
    def __init__(self, length=None, make=lambda i: {"x": torch.zeros(3), "y": i % 2}):
        self.length, self.make = length, make

    def __iter__(self):
        i = 0
        while i != self.length:
            yield self.make(i)
            i += 1


class SizedStream(Stream):
    def __len__(self):
        return self.length


def marked_line(function, mark="# here"):
    """The number of the line of a function that carries a mark."""
    lines, start = inspect.getsourcelines(function)
    return start + next(n for n, line in enumerate(lines) if line.rstrip().endswith(mark))


class Learner:
    """A model and its optimizer, for loops in which only the steps matter."""

    def __init__(self):
        self.model = torch.nn.Linear(2, 1)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1)
        self.steps = 0

    def backward(self):
        self.model(torch.zeros(1, 2)).sum().backward()

    def step(self):
        self.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.steps += 1
