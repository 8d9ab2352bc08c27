"""Every call of a `DeviceCollective`, beside what plain torch gives for it."""

import torch

from tests.support.helpers import assert_identical

DTYPES = [torch.float32, torch.bfloat16, torch.complex64, torch.int64]


def check_every_call(group, device, lengths=(0, 1, 5, 3001)):
    rank, size = group.rank, group.size
    generator = torch.Generator().manual_seed(0)
    for number, length in enumerate(lengths):
        for dtype in DTYPES[number % 2 :: 2]:
            # Small whole numbers, whose sum is the same in any order.
            rows = torch.randint(-9, 9, (size, size, length), generator=generator).to(dtype)
            total = sum(rows)
            reduced, scattered, sent = (rows[rank].to(device, copy=True) for _ in range(3))
            odd, rooted = (rows[rank, 0].to(device, copy=True) for _ in range(2))
            gathered, received = torch.zeros_like(sent), torch.zeros_like(sent)
            apart = torch.zeros_like(odd)
            gathered[rank] = odd
            calls = [
                group.all_reduce(reduced),
                group.all_reduce(odd),
                group.reduce_scatter(scattered[rank], scattered),
                group.reduce_scatter(apart, sent),
                group.all_gather(gathered, gathered[rank]),
                group.all_to_all(received, sent),
                group.broadcast(rooted, size - 1),
            ]
            for call in calls:
                call.wait()
            rest = rows[rank].clone()
            rest[rank] = total[rank]
            results = [reduced, odd, scattered, apart, gathered, received, rooted]
            expected = [total, total[0], rest, total[rank], rows[:, 0], rows[:, rank], rows[-1, 0]]
            for result, each in zip(results, expected, strict=True):
                assert_identical(result.cpu(), each)
    noise = torch.randn(size, 5000, generator=generator)
    own = noise[rank].to(device, copy=True)
    group.all_reduce(own).wait()
    group.confirm()
    torch.testing.assert_close(own.cpu(), noise.sum(0))
    return own.cpu().numpy().tobytes()
