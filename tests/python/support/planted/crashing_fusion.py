import os

from support.planted import fuses, planted

prepare = planted(lambda node, graph, is_nested: fuses("MatMul", "Add")(node, graph) and os.abort())
