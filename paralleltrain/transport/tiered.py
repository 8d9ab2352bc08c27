"""The collective of several hosts. Each host's first worker exchanges data for its others."""

import itertools
from collections.abc import Callable, Sequence

from paralleltrain.serialization import wire
from paralleltrain.transport.collective import Collective, Reduction


class TieredCollective(Collective):
    """Ranks count through the hosts in order.

    Args:
        between: That of the hosts' first workers; None on the others.
        sizes: Each host's number of workers.
    """

    def __init__(
        self, local: Collective, between: Collective | None, sizes: Sequence[int], host: int
    ) -> None:
        self.local, self.between, self.host = local, between, host
        ends = list(itertools.accumulate(sizes))
        #: The ranks on each host.
        self.hosts = [range(end - size, end) for size, end in zip(sizes, ends, strict=True)]
        self.shares_memory = local.shares_memory
        self.uses_network = len(sizes) > 1 and (between is None or between.uses_network)
        #: Called as each exchange begins, for whoever has another thread using the collective.
        self.before_call: Callable[[], None] = lambda: None
        super().__init__(self.hosts[host][local.rank], ends[-1], lambda: None)

    @property
    def bytes_sent(self) -> int:
        return sum(tier.bytes_sent for tier in self._tiers())

    @bytes_sent.setter
    def bytes_sent(self, count: int) -> None:
        for tier in self._tiers():
            tier.bytes_sent = count if tier is self.local else 0

    def all_gather(self, payload: bytes) -> list[bytes]:
        self.before_call()
        own, others = self.local.all_gather(payload), b""
        if self.between is not None:
            hosts = self.between.all_gather(wire.encode(own))
            hosts[self.host] = b""
            others = wire.encode(hosts)
        hosts = wire.decode(self.local.all_gather(others)[0])
        return [each for host in hosts for each in (wire.decode(host) if host else own)]

    def all_to_all(self, payloads: Sequence[bytes]) -> list[bytes]:
        self.before_call()
        local, replies = self.local, [b""] * self.local.size
        posted = local.all_to_all([wire.encode(list(payloads)), *replies[1:]])
        if self.between is not None:
            by_worker = list(map(wire.decode, posted))
            by_host = [[own[host.start : host.stop] for own in by_worker] for host in self.hosts]
            arrived = self.between.all_to_all(list(map(wire.encode, by_host)))
            by_sender = [own for batch in arrived for own in wire.decode(batch)]
            replies = [wire.encode(list(each)) for each in zip(*by_sender, strict=True)]
        return wire.decode(local.all_to_all(replies)[0])

    def all_reduce(self, reductions: Sequence[Reduction]) -> None:
        raise TypeError("Each tier has weights of its own: reduce on `local` and `between`.")

    def close(self) -> None:
        for tier in self._tiers():
            tier.close()

    def _tiers(self) -> list[Collective]:
        return [self.local] if self.between is None else [self.local, self.between]


def on_this_host(collective: Collective) -> Collective:
    return collective.local if isinstance(collective, TieredCollective) else collective
