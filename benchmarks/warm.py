"""Real workers that outlive a wrapper, for when starting them takes longer than the work."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

from paralleltrain.config.placement import Placement
from paralleltrain.driver import workers as driver
from paralleltrain.launch.failures import FailureBudget
from paralleltrain.launch.pool import Pool
from paralleltrain.protocol import messages


class WarmPool(Pool):
    def __init__(self, placement: Placement) -> None:
        super().__init__(placement)
        self.wait_until_ready()
        self.is_lent = False
        self._founders = self.pids
        self._own_blocks = set(self.file.versions)

    def take_back(self) -> None:
        if self.has_lost_a_worker() or self.pids != self._founders:
            self.close()
            return
        self.expect(FailureBudget(0), [])
        self.call_all(messages.Unload())
        self.free_memory()
        for block in set(self.file.versions) - self._own_blocks:
            self.file.release(block)
        self.control_block.begin_group()
        self.is_lent = False


class Loan:
    """One wrapper's use of a WarmPool."""

    def __init__(self, pool: WarmPool) -> None:
        self._pool, self.is_open = pool, True
        pool.is_lent = True

    def __getattr__(self, name: str) -> Any:
        return getattr(self._pool, name)

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self._pool.take_back()


class Lender:
    """Stands in for the class `Pool` in `driver.driver`."""

    def __init__(self, pool_type: type[WarmPool] = WarmPool) -> None:
        self.pools: list[WarmPool] = []
        self._pool_type = pool_type

    def __call__(self, placement: Placement) -> Loan:
        for pool in self.pools:
            if pool.placement == placement and pool.is_open and not pool.is_lent:
                return Loan(pool)
        self.pools.append(self._pool_type(placement))
        return Loan(self.pools[-1])

    def close(self) -> None:
        for pool in self.pools:
            pool.close()


@contextlib.contextmanager
def workers_kept() -> Iterator[None]:
    with contextlib.closing(Lender()) as lender, mock.patch.object(driver, "Pool", lender):
        yield
