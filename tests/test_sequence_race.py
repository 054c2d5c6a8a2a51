"""The finite element rivals of the `rivals` suite solve the problems that they are raced on."""

import pytest

from benchmarks.sequence_race import ELEMENT_RACES, build_race

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ELEMENT_RACES)
def test_rival_reaches_the_tolerance_only_at_high_order(name, monkeypatch):
    monkeypatch.setenv("NGS_NUM_THREADS", "1")  # its idle threads spin
    pytest.importorskip(ELEMENT_RACES[name][0])
    race = build_race(name)
    solve = next(iter(race.rival_solvers.values()))
    assert race.measure_error(solve(12)) <= race.rtol < race.measure_error(solve(4))
