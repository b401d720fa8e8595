from loadtests.chaos import run_chaos
from loadtests.support.chaos.runner import RequestOutcome


def test_short_chaos_run_violates_no_invariant():
    result = run_chaos(seed=1, min_request_count=1500, max_fault_duration_s=0.4, timeout_s=240)
    assert result.violations == []
    assert len(result.fault_counts) == 11
    assert result.request_counts[RequestOutcome.CORRECT] > 1000
