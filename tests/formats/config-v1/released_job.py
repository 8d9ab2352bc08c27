import torch


def model():
    return torch.nn.Linear(2, 2).double()


def batches():
    inputs = torch.arange(96, dtype=torch.float64).view(12, 4, 2).sin()
    return [(each, each.argmax(1)) for each in inputs]


def scheduler(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
