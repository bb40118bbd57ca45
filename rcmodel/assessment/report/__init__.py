"""The report: one HTML file that needs no network and runs no script."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from rcmodel.assessment.adapters.system_config import RECOVERIES
from rcmodel.assessment.measurements import fault_campaigns, fault_sensitivity, forecasts, reliability_study
from rcmodel.assessment.report import charts, formatting
from rcmodel.assessment.results.stress_results import StressResults
from rcmodel.assessment.sizes import format_epsilon
from rcmodel.proportions import compute_worst_margin


def render_html(results: StressResults) -> str:
    environment = Environment(
        loader=PackageLoader(__name__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "percent": formatting.format_percent,
        "whole_percent": formatting.format_whole_percent,
        "number": formatting.format_number,
        "rate": formatting.format_rate,
        "count": formatting.format_count,
        "thousands": "{:,}".format,
        "epsilon": format_epsilon,
    }
    environment.globals |= {
        "charts": charts,
        "formatting": formatting,
        "forecasting": forecasts,
        "worst_margin": compute_worst_margin,
        "study": reliability_study,
        "sensitivity": fault_sensitivity,
        "images_per_flip": fault_campaigns.IMAGES_PER_FLIP,
        "recoveries": RECOVERIES,
    }
    return environment.get_template("page.html").render(results=results, setup=results.setup)
