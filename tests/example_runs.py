"""What each example must print and draw, and the options that make it quick."""

import re
from collections.abc import Callable
from typing import NamedTuple

import matplotlib.image
import pytest


def numbers(pattern, output):
    return [float(number) for number in re.search(pattern, output).groups()]


def chamfer(output):
    first, last = numbers(r"from ([\d.]+) to ([\d.]+)", output)
    assert last < first / 100


def colour_transfer(output):
    misses = [*map(float, re.findall(r"mean colour is off by ([\d.]+)", output))]
    assert len(misses) == 2
    assert max(misses) < 0.05  # The error of a small sample. The photographs differ by 0.35.


def digits(output):
    assert numbers(r"held-out accuracy: ([\d.]+)%", output)[0] >= 95


def galaxies(output):
    measured, expected = numbers(r"falls as r\^([\d.-]+), and in theory as r\^([\d.-]+)", output)
    assert abs(measured - expected) < 0.15
    assert numbers(r"(\d+) groups have", output)[0] > 100


def gaussian_process(output):
    rounds, error = numbers(r"after (\d+) rounds, the mean is off by ([\d.]+)", output)
    assert rounds < 30
    assert error < 0.1


def icp(output):
    assert numbers(r"off by ([\d.]+) degrees", output)[0] < 0.5


def kepler(output):
    fits = re.findall(r"(\w+) +([\d.]+) \+- ([\d.]+), truly ([\d.]+)", output)
    assert len(fits) == 4
    for name, fitted, error, truth in fits:
        assert abs(float(fitted) - float(truth)) < 3 * float(error) < 0.06, name


def liquid(output):
    assert numbers(r"([\d.]+) million atom-steps", output)[0] > 0
    assert numbers(r"10,000 steps, the energy per atom varied by ([\d.e-]+)", output)[0] < 2e-3
    assert 1 < numbers(r"peaks at ([\d.]+)", output)[0] < 1.15


def potential(output):
    size, error = numbers(r"forces of ([\d.]+) eV/Å are off by ([\d.]+)", output)
    assert error < size / 4
    assert numbers(r"the energy per atom varied by ([\d.e-]+)", output)[0] < 2e-3


def tsne(output):
    assert numbers(r"same digit for ([\d.]+)%", output)[0] >= 97


class Example(NamedTuple):
    assert_printed: Callable  # It has the example's name.
    small: str
    least_contrast: float = 0.05

    @property
    def path(self):
        return f"examples/{self.assert_printed.__name__}.py"

    def assert_succeeded(self, output, picture):
        self.assert_printed(output)
        assert matplotlib.image.imread(picture).std() > self.least_contrast


EXAMPLES = [
    Example(chamfer, ""),
    Example(colour_transfer, "--samples 1024", 0.1),
    Example(digits, "--steps 100", 0.1),
    Example(galaxies, ""),
    Example(gaussian_process, "--points 5000", 0.1),
    Example(icp, "--points 10000"),
    Example(kepler, ""),
    Example(liquid, "--cells 5"),
    Example(potential, "--steps 200"),
    Example(tsne, "--steps 200"),
]
each_example = pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.path)
