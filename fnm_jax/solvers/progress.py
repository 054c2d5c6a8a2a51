"""Progress bars."""

import contextlib
import sys
from collections.abc import Generator
from typing import Any

# An automatic progress bar appears only after this delay.
DELAY_SECONDS = 2.0


@contextlib.contextmanager
def open_progress_bar(
    progress: bool | None, total: int | None, unit: str, *, rate: bool = True
) -> Generator[Any]:
    """Yield a tqdm bar. Pass `refresh=False` to its setters, because a refresh would bypass the delay.

    Args:
        progress: whether to show it. None shows it only in interactive use, after a delay, and erases it.
        total: the final count, if it is known.
        unit: what is counted.
        rate: whether to show the speed and the remaining time, which mislead if steps differ in cost.
    """
    from tqdm import tqdm  # not tqdm.auto, which warns in a notebook without ipywidgets

    is_automatic = progress is None
    count_format = "{l_bar}{bar}| {n}/{total}" if total else "{n}"
    with tqdm(
        bar_format=None if rate else count_format + "{unit} [{elapsed}{postfix}]",
        total=total,
        unit=f" {unit}",
        disable=not (_is_interactive() if is_automatic else progress),
        delay=DELAY_SECONDS if is_automatic else 0,
        leave=not is_automatic,
        miniters=0,  # so that `update(0)` refreshes the elapsed time
        # Notebooks color what goes to stderr as an error.
        file=sys.stdout if _is_in_notebook() else sys.stderr,
    ) as bar:
        yield bar


def _is_interactive() -> bool:
    return _is_in_notebook() or (sys.stderr is not None and sys.stderr.isatty())


def _is_in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")
