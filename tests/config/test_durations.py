import pytest

from torchbisect.cli import options
from torchbisect.model.errors import UsageError

TIMES = {
    "90": 90,
    "45m": 2700,
    "1h30m": 5400,
    "1H 30 min": 5400,
    "1d": 86400,
    "5 sec": 5,
    "1.5h": 5400,
    ".5m": 30,
    "5.": 5,
    "+5": 5,
    "1e3": 1000,
    "1E+2m": 6000,
    "1_000s": 1000,
    "1234567890": 1234567890,
}


@pytest.mark.parametrize(("text", "seconds"), TIMES.items())
def test_a_flag_and_the_config_read_a_time_alike(folder, text, seconds):
    [plan] = folder.plans(f"repros: {{a: {{script: a.py, timeout: {text}}}}}")
    assert plan.jobs[0].timeout == options.seconds(text, "--timeout") == seconds


@pytest.mark.parametrize("text", ["0", "0h0m", "-1", "h", "1w", "1..5", "1_", "1e999", "nan"])
def test_both_refuse_what_is_no_time(folder, text):
    assert "is no time above 0" in folder.refusal(f"script: a.py\ntimeout: {text}")
    with pytest.raises(UsageError, match=r"--budget .* is no length of time"):
        options.seconds(text, "--budget")
