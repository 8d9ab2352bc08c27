import pytest

from paralleltrain.driver import workers as driver


@pytest.fixture
def built(lender, monkeypatch):
    """`built(builder, workers)` borrows warm workers, or with 0 trains in this process."""
    monkeypatch.setattr(driver, "Pool", lender)
    wrappers = []

    def built(builder, workers=0):
        if workers:
            builder.workers(workers).devices(["cpu"]).threads_per_worker(1)
        wrappers.append(builder.progress(False).build())
        return wrappers[-1]

    yield built
    for wrapper in wrappers:
        wrapper.close()
