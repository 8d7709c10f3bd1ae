from support.planted import fuses, planted

prepare = planted(lambda node, graph, is_nested: fuses("Conv", "Relu")(node, graph))
