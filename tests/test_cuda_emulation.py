"""The emulation stands in for a GPU, so it must refuse what one would."""

import pytest
from conftest import emulation, using

from jaxops15 import reciprocal

pytestmark = [pytest.mark.emulated, pytest.mark.arithmetic]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("empty grid", "grid"),
        ("oversized grid", "grid"),
        ("oversized block", "block"),
        ("too much shared memory", "too much shared memory"),
        ("beyond shared memory", "beyond shared memory"),
        ("out of bounds", "out of bounds"),
        ("misaligned", "misaligned"),
        ("deadlock", "deadlock"),
    ],
)
def test_a_fault_is_an_error_from_which_the_emulation_recovers(fault, message):
    with using("cuda-emulated"):
        with pytest.raises(RuntimeError, match=message):
            emulation().commit_fault(fault)
        assert reciprocal(4.0) == 0.25
        assert "Reciprocal" in emulation().take_launches()[-1][0]


def test_reversing_the_threads_exposes_a_race():
    with using("cuda-emulated"):
        emulation().commit_fault("race")
    with using("cuda-emulated-reversed"), pytest.raises(RuntimeError, match="race"):
        emulation().commit_fault("race")
