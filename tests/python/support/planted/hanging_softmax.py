import time

from support.planted import planted

prepare = planted(lambda node, graph, is_nested: node.op_type == "Softmax" and time.sleep(3600))
