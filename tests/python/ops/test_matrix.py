"""Every operator, at every version, in every dtype that its schema allows."""

import pytest
from support.cells import cells_by_operator, check_all

import sardonyx as sx

NOT_READ = {
    # Hints that change no result.
    *((op_type, "output_sequence") for op_type in ("RNN", "GRU", "LSTM")),
    ("LinearAttention", "chunk_size"),
    # Python reads these, at load.
    ("ImageDecoder", "pixel_format"),
    ("RegexFullMatch", "pattern"),
}


@pytest.mark.parametrize("op_type", cells_by_operator())
def test_every_version_and_dtype(target, op_type):
    check_all(cells_by_operator()[op_type], lambda case: case.check(target.run(case.model, case.feeds)))


@pytest.mark.parametrize("op_type", cells_by_operator())
def test_lowerings_read_every_attribute(op_type):
    def check(case):
        model = sx.load(case.model, threads=1)
        model.run(case.feeds)
        unread = model._graph.unread_attributes()
        nodes = sum(node.op_type == op_type for node in case.model.graph.node)
        assert {entry for entry in unread if entry[0] == op_type and unread.count(entry) == nodes} <= NOT_READ

    check_all(list({cell.version: cell for cell in reversed(cells_by_operator()[op_type])}.values()), check)
