import pytest

from tests.hosts.process import run


@pytest.mark.parametrize("step", [7, pytest.param(1, marks=pytest.mark.exhaustive)])
def test_t1_no_cut_of_a_stream_loses_a_call_or_leaks_a_marker(host, step):
    status, output = run(host, "-m", "tests.hosts.parsers", host, step, imported=True)
    assert status == 0, output
    assert "11 replies, 0 faults" in output, output
