import pytest

from tests.motion.clips import without_pictures_or_intervals


@pytest.fixture(scope="module", autouse=True)
def quick_runs():
    """tests/test_cli.py and the conformance tests check a run's report and intervals."""
    with without_pictures_or_intervals():
        yield
