"""Holds a target to the values of a traced graph."""

import dataclasses

import onnx


def assert_gives(target, graph, outputs, **options):
    """Loads the model once and runs it at each size, then at the first again."""
    case = graph.case(outputs)
    case = dataclasses.replace(case, later=[*case.later, case.data_sets[0]])
    try:
        loaded = target.load(case.model, **options)
        case.check([loaded.run(data.feeds) for data in case.data_sets])
    except Exception as error:
        error.add_note(f"with {options} in\n{onnx.printer.to_text(case.model)}")
        raise
