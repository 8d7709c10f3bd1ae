from support.planted import planted

prepare = planted(lambda node, graph, is_nested: any(each.s == b"cubic" for each in node.attribute))
