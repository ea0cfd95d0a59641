"Costly cases that differ little: a few run in `make test`, and all of them in `make test-full`."

from itertools import product

import pytest


def cases(*axes, quick):
    "Every combination of the `axes`, for `parametrize`. Those that are not in `quick` are marked slow."
    combinations = list(product(*axes))
    assert set(quick) <= set(combinations)
    return [pytest.param(*each, marks=[] if each in quick else pytest.mark.slow) for each in combinations]
