"""The report as a notebook cell's result."""

from typing import TYPE_CHECKING

from lightning_steptime.report.render.costliest import costliest_functions, costliest_lines, costliest_modules
from lightning_steptime.report.render.description import footer
from lightning_steptime.report.render.templates import render
from lightning_steptime.report.render.verdict import headline, verdict

if TYPE_CHECKING:
    from lightning_steptime.report.model import Report


def notebook_html(report: "Report") -> str:
    html = render(
        "notebook.html",
        report=report,
        headline=headline(report),
        verdict=verdict(report),
        modules=costliest_modules(report),
        lines=costliest_lines(report),
        functions=costliest_functions(report),
        footer=footer(report),
    )
    return html.encode(errors="backslashreplace").decode()  # the kernel cannot send a lone surrogate
