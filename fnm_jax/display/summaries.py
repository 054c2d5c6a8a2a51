"""Text and HTML summaries of problems and solutions. They never call a user-supplied function."""

from __future__ import annotations

import html
from typing import TYPE_CHECKING, Any

from fnm_jax.display.formatting import (
    collect_coefficients,
    format_condition,
    format_list,
    format_value,
    get_family_label,
    quote_name,
    truncate_items,
    truncate_text,
)
from fnm_jax.display.protocols import is_plate
from fnm_jax.domains.domain import Domain
from fnm_jax.networks.network import split_by_family

if TYPE_CHECKING:
    from fnm_jax.problems.problem import Problem
    from fnm_jax.solution.solution import Solution

# Pairs of a label and a text.
TableRows = list[tuple[str, str]]

MAX_DOMAIN_TEXT_LENGTH = 160


def format_problem_text(problem: Problem) -> str:
    """Format the domain, coefficients and boundary conditions of `problem` as plain text."""
    rows = _build_problem_rows(problem)
    width = max((len(label) for label, _ in rows), default=0)
    return "\n".join([_format_heading(problem), *(f"  {label:{width}}  {text}" for label, text in rows)])


def format_problem_html(problem: Problem) -> str:
    """Format the domain, coefficients and boundary conditions of `problem` as an HTML table."""
    return _format_html_table(_format_heading(problem), _build_problem_rows(problem))


def format_solution_html(u: Solution) -> str:
    """Format the result, error estimate, neuron counts and domain of `u` as an HTML table."""
    family_counts = [
        f"{get_family_label(subnetwork.elements)}: {len(subnetwork.coefficients)}"
        for subnetwork in split_by_family(u.network)
    ]
    neuron_text = f"{u.neurons} ({', '.join(family_counts)})"
    partition = u.network.subdomains
    if partition is not None and len(partition.subdomains) > 1:
        neuron_text += f", in {len(partition.subdomains)} subdomains"
    rows = [
        ("result", u.result.name),
        ("error estimate", format_value(u.error_estimate, ".1e")),
        ("neurons", neuron_text if u.neurons else "0"),
        ("domain", _format_domain(u.domain)),
    ]
    if u.problem is not None:
        rows.append(("problem", _format_heading(u.problem)))
    return _format_html_table("Solution", rows)


def _format_heading(problem: Problem) -> str:
    order = 2 * getattr(problem, "half_order", 0)
    class_name = type(problem).__name__
    return f"{class_name} problem of order {order}" if order and not is_plate(problem) else class_name


def _build_problem_rows(problem: Problem) -> TableRows:
    if not hasattr(problem, "boundary_energies"):  # A debugger may call `repr` before `__init__` returns.
        return []
    texts_by_name: dict[str, list[str]] = {}
    for name, value in collect_coefficients(problem):
        texts_by_name.setdefault(name, []).append(format_value(value))
    rows = [("domain", _format_domain(problem.domain))]
    rows += [
        (name, " + ".join(truncate_items(texts))) for name, texts in texts_by_name.items() if texts != ["0"]
    ]
    if is_plate(problem):
        rows.append(("poisson", format_value(problem.poisson)))
    if problem.point_loads:
        rows.append(("point loads", format_list(map(format_value, problem.point_loads))))
    conditions = (*problem.boundary, *problem.boundary_energies)
    condition_texts = [
        format_condition(condition) + _format_where(condition.where) for condition in conditions
    ]
    if hasattr(problem, "imaginary_conditions"):
        imaginary_texts = map(format_condition, vars(problem)["imaginary_conditions"])
        condition_texts = [
            f"Re: {real}; Im: {imaginary}"
            for real, imaginary in zip(condition_texts, imaginary_texts, strict=True)
        ]
    condition_texts += [f"Periodic({axis})" for axis in problem.periodic_axes]
    if problem.half_order:
        lines = truncate_items(condition_texts) or ["none" if hasattr(problem, "residual") else "natural"]
        rows += [("" if index else "boundary", text) for index, text in enumerate(lines)]
    return rows


def _format_where(where: Any) -> str:
    if where is None:
        return ""
    if callable(where):
        return f" where {format_value(where)} holds"
    return f" on {format_list(map(quote_name, sorted(where)))}"


def _format_domain(domain: Domain) -> str:
    text = repr(domain)
    if len(text) <= MAX_DOMAIN_TEXT_LENGTH:
        return text
    return f"{truncate_text(text, MAX_DOMAIN_TEXT_LENGTH)} in {domain.dimension} dimensions"


def _format_html_table(heading: str, rows: TableRows) -> str:
    # Notebooks typeset text between dollar signs as TeX, except inside <code>.
    format_cell = '<td style="text-align:left"><code style="background:none">{}</code></td>'.format
    body = "".join(
        f'<tr><th style="text-align:left">{html.escape(label)}</th>{format_cell(html.escape(text))}</tr>'
        for label, text in rows
    )
    return (
        f'<table><tr><th colspan="2" style="text-align:left">{html.escape(heading)}</th></tr>{body}</table>'
    )
