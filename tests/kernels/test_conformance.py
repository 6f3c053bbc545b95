import pytest

from tritwise.conformance import CASES


@pytest.mark.parametrize("case", CASES, ids=str)
def test_matches_reference(device, case):
    case.run(device)


def test_names_are_unique():
    assert len({str(case) for case in CASES}) == len(CASES)
