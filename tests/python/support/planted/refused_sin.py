from support.planted import planted


def refuse(node, graph, is_nested):
    if node.op_type == "Sin":
        raise NotImplementedError("Sin is not written yet")


prepare = planted(refuse)
