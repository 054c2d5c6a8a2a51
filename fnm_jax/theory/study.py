"""A quantity measured at several sizes, with its convergence order, table and plot."""

import copy
import html
import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from fnm_jax.display.canvas import escape_legend_label, get_or_create_axes
from fnm_jax.inputs import arguments

# The `variable` of a study over the penalty. Its errors decrease as the variable decreases.
PENALTY_VARIABLE = "δ"
# A single integer n expands to the sizes n, n/2, ..., n/2^HALVING_COUNT.
HALVING_COUNT = 4


class Study:
    """The measured convergence of a quantity. Order p means that the values decay as size^−p, or as δ^p.

    Attributes:
        variable: the name of the independent variable.
        sizes: the values of the independent variable, of shape (rows,).
        quantity: the name of the measured quantity.
        values: the measurements, of shape (rows,).
        predicted: the theoretical order, or None if no theorem applies.
        bounds: labeled curves of shape (rows,), shown in the table and in the plot.
        columns: labeled arrays of shape (rows,), shown only in the table.
    """

    def __init__(
        self,
        variable: str,
        sizes: Any,
        quantity: str,
        values: Any,
        predicted: float | None,
        bounds: dict[str, np.ndarray] | None = None,
        columns: dict[str, np.ndarray] | None = None,
    ) -> None:
        self.variable = variable
        self.sizes = np.asarray(sizes)
        self.quantity = quantity
        self.values = np.asarray(values, float)
        self.predicted = predicted
        self.bounds = bounds or {}
        self.columns = columns or {}

    @property
    def order(self) -> float:
        """The order is a log-log least-squares fit to the positive values, or NaN with fewer than two."""
        return self._fit_order(slice(None))

    @property
    def orders(self) -> np.ndarray:
        """The local orders are those between consecutive rows, and have shape (rows − 1,)."""
        return np.array([self._fit_order(slice(row, row + 2)) for row in range(len(self.sizes) - 1)])

    def beside(self, label: str, bound: Callable[[np.ndarray], Any] | Any) -> Self:
        """Add a curve to a copy of the study.

        Args:
            label: the name of the curve in the table and the legend.
            bound: a scalar, an array of shape (rows,), or a function that maps `sizes` to either.

        Returns:
            The copy, with the curve in its `bounds`.
        """
        arguments.validate_instance("label", label, str, "a string")
        curve = bound(self.sizes) if callable(bound) else bound
        curve = arguments.validate_real_array("bound", curve, "numbers")
        if curve.shape not in ((), self.sizes.shape):
            raise ValueError(f"`bound` must give {len(self.sizes)} values, not shape {curve.shape}.")
        study = copy.copy(self)
        study.bounds = {**self.bounds, label: np.broadcast_to(curve, self.sizes.shape)}
        return study

    def plot(self, ax: Any = None) -> Any:
        """Plot the values, the predicted order and the bounds on logarithmic axes, and return the axes."""
        ax = get_or_create_axes(ax)
        (line,) = ax.plot(self.sizes, self.values, "o-", label=f"measured, order {_format_order(self.order)}")
        if self.predicted is not None:
            predicted_values = self.values[0] * (self.sizes / self.sizes[0]) ** (
                self._slope_sign * self.predicted
            )
            label = f"predicted order {_format_order(self.predicted)}"
            ax.plot(self.sizes, predicted_values, ":", color=line.get_color(), label=label)
        for label, curve in self.bounds.items():
            # Matplotlib would parse an unescaped "$" as mathtext.
            ax.plot(self.sizes, curve, "--", label=escape_legend_label(label).replace("$", r"\$"))
        self._configure_axes(ax, self.quantity, self.values)
        ax.set_ymargin(0.2)  # Keeps the legend clear of the curves.
        ax.legend(loc="lower right" if self.variable == PENALTY_VARIABLE else "lower left", fontsize="small")
        return ax

    def __repr__(self) -> str:
        rows = self._format_rows()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ("  ".join(map(str.rjust, row, widths)).rstrip() for row in rows)
        return "\n".join([*lines, self._format_caption()])

    def _repr_html_(self) -> str:
        header, *rows = self._format_rows()
        caption = f'<caption style="caption-side: bottom">{self._format_caption()}</caption>'
        body = "".join(_format_html_row("td", cells) for cells in rows)
        return f"<table>{caption}<thead>{_format_html_row('th', header)}</thead><tbody>{body}</tbody></table>"

    def _configure_axes(self, ax: Any, quantity: str, values: np.ndarray) -> None:
        y_scale = "log" if values.any() else "linear"
        ax.set(xscale="log", yscale=y_scale, xlabel=self.variable, ylabel=quantity)
        ax.set_xticks(self.sizes, [f"{size:g}" for size in self.sizes])
        ax.set_xticks([], minor=True)

    @property
    def _slope_sign(self) -> int:
        return 1 if self.variable == PENALTY_VARIABLE else -1

    def _fit_order(self, rows: slice) -> float:
        is_positive = self.values[rows] > 0
        sizes = self.sizes[rows][is_positive]
        values = self.values[rows][is_positive]
        if len(set(sizes)) < 2:
            return math.nan
        return float(self._slope_sign * np.polyfit(np.log(sizes), np.log(values), 1)[0])

    def _format_rows(self) -> list[tuple[str, ...]]:
        columns = [
            [self.variable, *(f"{size:g}" for size in self.sizes)],
            _format_column(self.quantity, self.values),
            ["order", "", *map(_format_order, self.orders)],
            *(_format_column(label, values) for label, values in self.bounds.items()),
            *(_format_column(label, values) for label, values in self.columns.items()),
        ]
        return list(zip(*columns, strict=True))

    def _format_caption(self) -> str:
        predicted = "none" if self.predicted is None else _format_order(self.predicted)
        return f"fitted order {_format_order(self.order)}, predicted {predicted}"


def _format_order(order: float) -> str:
    return "none" if math.isnan(order) else f"{order:.2f}"


def _format_column(label: str, values: np.ndarray) -> list[str]:
    return [label, *(f"{value:.3e}" for value in values)]


def _format_html_row(tag: str, cells: tuple[str, ...]) -> str:
    content = "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells)
    return f"<tr>{content}</tr>"


def parse_sizes(name: str, value: Any, max_size: int) -> list[int]:
    """Validate the sizes of a study.

    Args:
        name: the parameter's name, for error messages.
        value: a sequence of integers, or one integer, which expands to itself and HALVING_COUNT halvings.
        max_size: the largest valid size.

    Returns:
        The distinct sizes in increasing order.
    """
    if not isinstance(value, list | tuple | range) and np.ndim(value) == 0:
        largest_size = arguments.validate_integer(name, value, maximum=max_size)
        return sorted({max(1, largest_size >> shift) for shift in range(HALVING_COUNT + 1)})
    if not len(value):
        raise ValueError(f"`{name}` must contain at least one size, but is empty.")
    return sorted({arguments.validate_integer(name, size, maximum=max_size) for size in value})
