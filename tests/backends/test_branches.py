"""Which operations a CUDA graph may run side by side. The streams are stand-ins, so no GPU is needed."""

from contextlib import contextmanager
from itertools import count

import pytest
import torch as th

from sb3_double_dueling.backends.branches import Branches


class Stream:
    """Knows which operations are sure to have finished before its next one starts."""

    def __init__(self):
        self.finished = frozenset()

    def record_event(self):
        return self.finished

    def wait_event(self, event):
        self.finished |= event

    def wait_stream(self, other):
        self.finished |= other.finished


@pytest.fixture
def waits_of(monkeypatch):
    def run(program, n_streams=8):
        waits, numbers = [], count()

        @contextmanager
        def launch_on(stream):
            yield
            waits.append(set(stream.finished))
            stream.finished |= {next(numbers)}

        monkeypatch.setattr(th.cuda, "stream", launch_on)
        streams, x = [Stream() for _ in range(n_streams)], th.ones(4)
        with Branches(streams):
            program(x)
        assert streams[0].finished == set(range(len(waits)))
        return waits

    return run


def diamond(x):
    return x.sin() + x.cos()


def overwrite_after_reading(x):
    x.sin(), x.cos()
    x[:2].neg_()
    x.exp()


def write_through_a_list_and_out(x):
    y, z = x.sin(), x.cos()
    th._foreach_neg_([y])
    th.exp(y, out=z)
    z.sqrt()


def batch_norm_writes_its_statistics(x):
    mean = x.sin()
    mean.cos()
    th.native_batch_norm(x.expand(2, 4), None, None, mean, x, True, 0.1, 1e-5)
    mean.exp()


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        (diamond, [set(), set(), {0, 1}]),
        (overwrite_after_reading, [set(), set(), {0, 1}, {0, 1, 2}]),
        (batch_norm_writes_its_statistics, [set(), {0}, {0, 1}, {0, 1, 2}]),
        (write_through_a_list_and_out, [set(), set(), {0}, {0, 1, 2}, {0, 1, 2, 3}]),
    ],
)
def test_an_operation_waits_for_just_those_that_share_its_memory(program, expected, waits_of):
    assert waits_of(program) == expected


def test_too_few_streams_only_add_waits(waits_of):
    assert waits_of(diamond, n_streams=1) == [set(), {0}, {0, 1}]
