from functools import partial

import pytest
from single_node import check_node


@pytest.fixture(params=["reference", pytest.param("cpu", marks=pytest.mark.slow)])
def target(request):
    return request.param


@pytest.fixture
def check(target):
    return partial(check_node, target=target)
