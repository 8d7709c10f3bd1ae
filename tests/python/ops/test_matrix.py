"""Every operator, at every version, in every dtype that its schema allows."""

import pytest
from support.cells import cells_by_operator, check_all


@pytest.mark.parametrize("op_type", cells_by_operator())
def test_every_version_and_dtype(target, op_type):
    check_all(cells_by_operator()[op_type], lambda case: case.check(target.run(case.model, case.feeds)))
