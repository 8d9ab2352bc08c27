"""A short script, which is nearly all start-up: `plain|default|two-workers [WARM_FITS]`."""

import json
import statistics
import sys
import time

PLAIN = "plain"
#: Their names on the command line, and in the table.
WAYS = {PLAIN: "plain loop", "default": "paralleltrain", "two-workers": "paralleltrain, workers(2)"}


def main(way: str, warm_fits: int) -> dict[str, float]:
    if way != PLAIN:
        from paralleltrain import ParallelWrapper
    import torch
    from torch import nn
    from torch.utils.data import DataLoader, TensorDataset

    torch.manual_seed(0)
    inputs, labels = torch.randn(256, 20), torch.randint(3, (256,))
    loader = DataLoader(TensorDataset(inputs, labels), 32, shuffle=True)
    model = nn.Sequential(nn.Linear(20, 32), nn.ReLU(), nn.Linear(32, 3))
    optimizer, loss = torch.optim.SGD(model.parameters(), lr=0.1), nn.CrossEntropyLoss()
    if way == PLAIN:
        for batch, targets in loader:
            optimizer.zero_grad()
            loss(model(batch), targets).backward()
            optimizer.step()
        return {}
    builder = ParallelWrapper.Builder(model).optimizer(optimizer).loss(loss)
    if way == "two-workers":
        builder.workers(2)
    with builder.build() as wrapper:
        wrapper.fit(loader)
        one_batch, times = [(inputs[:32], labels[:32])], []
        for _ in range(warm_fits):
            began = time.perf_counter()
            wrapper.fit(one_batch)
            times.append(1000 * (time.perf_counter() - began))
    return {"milliseconds": statistics.median(times)} if times else {}


if __name__ == "__main__":
    print(json.dumps(main(sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 0)))
