from support.planted import planted

prepare = planted(lambda node, graph, is_nested: node.op_type == "Sin")
