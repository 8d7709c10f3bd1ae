"""A conformance run as lines for a terminal, as JUnit XML and as an HTML page."""

from __future__ import annotations

import json
import re
from xml.etree import ElementTree

from rich.text import Text

from sardonyx.testing._axes import DTYPE_GROUPS
from sardonyx.testing._conformance.verdicts import Run
from sardonyx.testing._conformance.workers import Result
from sardonyx.testing._pages import asset, page

_COLORS = {"wrong": "red", "refused": "yellow", "crashed": "magenta", "timeout": "magenta", "fixed": "cyan"}
_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f\ud800-\udfff\ufffe\uffff]")


def _printable(text: str) -> str:
    """XML has no way to hold most control characters, and a terminal would obey them."""
    return _CONTROL_CHARACTERS.sub("\ufffd", text)


def result_line(run: Run, result: Result, verbose: bool) -> Text:
    status, lines = run.status(result), _printable(run.explanation(result)).splitlines()
    name = f"{result.case.name} on {result.target}" if len(run.targets) > 1 else result.case.name
    detail = "\n    ".join(lines) if verbose else " ".join(lines[:2])[:400]
    return Text.assemble(
        (f"{status:<9}", _COLORS.get(status, "green")), (_printable(name), "bold"), detail and f": {detail}"
    )


def summary_line(run: Run, target: str) -> Text:
    counts = run.counts(target)
    parts = [Text(f"{n} {status}", _COLORS.get(status, "green")) for status, n in counts.items() if n]
    name = target.ljust(max(map(len, run.targets)))
    return Text.assemble((name, "bold"), f"  of {sum(counts.values())}: ", Text(", ").join(parts))


def json_text(run: Run) -> str:
    return json.dumps(run.to_dict(), indent=1) + "\n"


def junit(run: Run) -> str:
    """A test suite per target. Crashes and timeouts are errors, and expected failures are skips."""
    tags = {"passed": "", "expected": "skipped", "crashed": "error", "timeout": "error"}
    root = ElementTree.Element("testsuites", name=f"sardonyx conformance: {run.suite}")
    for target in run.targets:
        results = [result for result in run.results if result.target == target]
        seconds = f"{sum(result.seconds for result in results):.3f}"
        suite = ElementTree.SubElement(root, "testsuite", name=target, tests=str(len(results)), time=seconds)
        for result in results:
            status, message = run.status(result), _printable(run.explanation(result))
            case = ElementTree.SubElement(
                suite,
                "testcase",
                classname=_printable(f"{target}.{result.case.op}"),
                name=_printable(result.case.name),
                time=f"{result.seconds:.3f}",
            )
            if tag := tags.get(status, "failure"):
                ElementTree.SubElement(
                    case, tag, type=status, message=message.partition("\n")[0]
                ).text = message
        for total, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
            suite.set(total, str(len(suite.findall(f"testcase/{tag}"))))
    if not run.is_complete:  # Or the cases that did run might pass for all of them.
        suite = ElementTree.SubElement(root, "testsuite", name="the run", tests="1", errors="1")
        case = ElementTree.SubElement(suite, "testcase", classname="the run", name="finishes")
        ElementTree.SubElement(
            case, "error", type="unfinished", message="The run did not reach its last case."
        )
    ElementTree.indent(root)
    return str(ElementTree.tostring(root, encoding="utf-8", xml_declaration=True), "utf-8")


def html(run: Run) -> str:
    # With no "<" left in it, nothing in the data can end the script element that holds it.
    data = json.dumps(run.to_dict() | {"dtypes": DTYPE_GROUPS["all"]}).replace("<", "\\u003c")
    body = f'{asset("conformance.html")}<script type="application/json" id="data">{data}</script>'
    return page("ONNX conformance", body, script=asset("conformance.js"))
