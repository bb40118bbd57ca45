"""The limits as JUnit XML, which CI systems display as test results."""

from xml.etree import ElementTree

from rcmodel.assessment.report.formatting import describe_baseline, format_limit_measurement, format_limit_name
from rcmodel.assessment.results.stress_results import StressResults

SUITE_NAME = "rcmodel stress"


def render_junit(results: StressResults) -> str:
    """One test case per limit, and one for the run. A limit that is not shown to hold is a failure."""
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name=SUITE_NAME)
    properties = ElementTree.SubElement(suite, "properties")
    setup = results.setup
    identifiers = {"date": setup.date, "model_sha256": setup.model_sha256, "weights_sha256": setup.weights_sha256}
    for name, value in (identifiers | {"data_sha256": setup.data_sha256}).items():
        if value:
            ElementTree.SubElement(properties, "property", name=name, value=value)

    run = ElementTree.SubElement(suite, "testcase", classname="stress", name="The run is complete")
    if results.unfinished_jobs:
        ElementTree.SubElement(run, "error", message=f"{len(results.unfinished_jobs)} jobs did not finish")
    ElementTree.SubElement(run, "system-out").text = describe_baseline(results.baseline)
    for limit in results.limits:
        case = ElementTree.SubElement(suite, "testcase", classname="stress.limits", name=format_limit_name(limit))
        message = f"{limit.status}: {format_limit_measurement(limit)}"
        if limit.status != "pass":
            ElementTree.SubElement(case, "failure", type=limit.status, message=message)
        ElementTree.SubElement(case, "system-out").text = message
    for attribute, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error")):
        suite.set(attribute, str(len(suite.findall(f".//{tag}"))))
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="utf-8", xml_declaration=True).decode()
