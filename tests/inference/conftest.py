import contextlib

import pytest

from tests.support.serving import Rig


@pytest.fixture
def rig():
    with contextlib.ExitStack() as stack:
        yield lambda model, **options: stack.enter_context(
            contextlib.closing(Rig(model, **options))
        )
