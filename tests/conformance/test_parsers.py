from tests.hosts.process import run


def test_t1_no_cut_of_a_stream_loses_a_call_or_leaks_a_marker(host):
    status, output = run(host, "-m", "tests.hosts.parsers", host)
    assert status == 0, output
    assert "11 replies, 0 faults" in output, output
