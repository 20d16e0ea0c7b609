import pytest

from hf_rlft.data.splits import require_splits
from hf_rlft.errors import InputError


@pytest.mark.parametrize(
    ("splits", "needed", "fix"),
    [
        ({"validation": [1]}, "test", "Add examples to it, or use `--split validation`."),
        ({"validation": [], "test": []}, "test", "Add examples to it."),
        ({"validation": [1]}, "train", "Add examples to it."),
    ],
)
def test_a_missing_split_is_refused_with_a_fix_that_would_work(splits, needed, fix):
    with pytest.raises(InputError, match=f"clips: the '{needed}' split") as refusal:
        require_splits(splits, {needed}, "clips")

    assert str(refusal.value).endswith(fix)
