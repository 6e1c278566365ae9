"""Fills in the HTML templates. Whatever goes into one is escaped."""

from typing import Any

import jinja2

from lightning_steptime.formatting import duration, name_function, name_line

_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, ""),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
    undefined=jinja2.StrictUndefined,
)
_ENVIRONMENT.filters |= {"duration": duration, "name_function": name_function, "name_line": name_line}


def render(template: str, **values: Any) -> str:
    return _ENVIRONMENT.get_template(template).render(values)
