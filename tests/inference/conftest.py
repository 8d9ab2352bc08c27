import pytest

from tests.support.serving import Rig


@pytest.fixture
def rig():
    with contextlib.ExitStack() as stack:
        yield lambda model, **options: stack.enter_context(
            contextlib.closing(Rig(model, **options))
        )


def rows(*counts, shape=(5,)):
    return [torch.randn(count, *shape, dtype=torch.float64) for count in counts]
