"""Access to matplotlib axes. Matplotlib is optional and slow to import, so the first plot imports it."""

from typing import Any

# Text properties that keep matplotlib from parsing user-supplied names as mathtext or TeX.
PLAIN_TEXT = {"parse_math": False, "usetex": False}


def get_or_create_axes(ax: Any = None) -> Any:
    """Return the matplotlib axes `ax`, or the axes of a new figure if `ax` is None."""
    try:
        from matplotlib.axes import Axes
    except ImportError as error:
        raise ImportError("Plots require matplotlib. Install fnm_jax with its `plots` extra.") from error
    if ax is None:
        from matplotlib import pyplot

        return pyplot.subplots(layout="constrained")[1]
    if not isinstance(ax, Axes):
        raise TypeError(f"`ax` must be matplotlib axes or None, not {ax!r}.")
    return ax


def escape_legend_label(label: str) -> str:
    """Escape a leading underscore, which would make matplotlib omit `label` from the legend."""
    return "\N{ZERO WIDTH SPACE}" + label if label.startswith("_") else label
