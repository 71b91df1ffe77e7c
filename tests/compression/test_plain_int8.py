"""What plain int8 would have given."""

from types import SimpleNamespace

import numpy as np
import pytest
from planning import prepared

from compressnas.compression.lowering import Lowering
from compressnas.compression.plain_int8 import SHARE, PlainInt8
from compressnas.core.clock import Clock
from compressnas.core.measuring import run_here
from compressnas.devices.base import Rounds
from compressnas.devices.capabilities import Capabilities
from compressnas.errors import TargetError
from compressnas.latency.timing import Comparison, exactly
from compressnas.quality.judge import Judge

OTHER = SimpleNamespace(timing=None, submission=SimpleNamespace(content=b"another model"))


@pytest.fixture(scope="module")
def pattern():
    loaded, teacher, plans = prepared("hardcoded_flatten", ["precision"])
    teacher.seconds_per_sample = 1e-3
    return loaded, teacher, plans


class Target:
    """Stands for a measurer and its device, on which every model takes twice as long as the original."""

    percentile = None

    def __init__(self, **capabilities):
        self.capabilities = Capabilities(**{"precisions": ("int8",)} | capabilities)
        self.device = self
        self.timed = []
        self.fed = []

    def time(self, jobs, seconds):
        self.timed.append(jobs[1][0])
        return Rounds(np.tile([1.0, 2.0], (9, 1)))

    def runner(self, content, feed, final):
        run = run_here(content)
        return lambda feed: self.fed.append(feed) or run(feed)


def trial(pattern, target, limit=600, made=()):
    loaded, teacher, _ = pattern
    builder = SimpleNamespace(teacher=teacher, lowering=Lowering(teacher, [], target.capabilities, 600))
    stages = SimpleNamespace(measurer=target, clock=Clock(limit, False), builder=builder, original_ms=1, made=made)
    return PlainInt8(loaded, stages, Judge(loaded.reference, loaded.kinds))


def test_it_is_measured_once_on_the_choosing_split_even_where_it_is_slower(pattern):
    plain, samples = trial(pattern, target := Target()), pattern[0].samples
    assert 0 < plain.seconds <= SHARE * 600
    plain.measure(OTHER)
    plain.measure(OTHER)
    (content,) = set(target.timed)
    assert b"QuantizeLinear" in content and plain.seconds == 0
    fidelity = pytest.approx(1, abs=0.1)
    assert plain.record == {"speedup": 0.5, "fidelity": fidelity, "samples": len(samples.choose), "bytes": len(content)}
    np.testing.assert_equal(target.fed, [batch.feed for batch in samples.deployed(samples.choose)])


def test_a_result_that_is_plain_int8_is_neither_made_nor_timed_again(pattern):
    loaded, _, plans = pattern
    excepting = plans.everything.last.copy()
    excepting[-1] = 0
    made = [
        SimpleNamespace(planner=SimpleNamespace(plans=plans), proposal=SimpleNamespace(plan=plan), content=content)
        for plan, content in ((excepting, b"not every layer"), (plans.everything.last, loaded.content))
    ]
    plain = trial(pattern, target := Target(), limit=5, made=made)
    plain.measure(SimpleNamespace(timing=Comparison(*map(exactly, (3, 1, 3))), submission=made[1]))
    assert (plain.record["speedup"], plain.record["bytes"], target.timed) == (3, len(loaded.content), [])


@pytest.mark.parametrize(
    ("capabilities", "limit"), [({"precisions": ("fp16",)}, 600), ({"slow_builds": True}, 600), ({}, 10)]
)
def test_it_is_left_out_without_int8_quick_builds_or_time(pattern, capabilities, limit):
    plain = trial(pattern, target := Target(**capabilities), limit)
    assert plain.seconds == 0
    plain.measure(OTHER)
    assert plain.record is None and not target.timed


def test_a_target_that_fails_on_it_costs_only_the_figure(pattern, monkeypatch):
    def unplugged(*_):
        raise TargetError("It does not answer.")

    monkeypatch.setattr(Target, "time", unplugged)
    plain = trial(pattern, Target())
    plain.measure(OTHER)
    assert plain.record is None
