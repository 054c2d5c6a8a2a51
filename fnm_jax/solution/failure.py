"""These exceptions report a solve that ended early, and carry its best solution."""

from typing import Any

ENABLE_X64_STATEMENT = 'jax.config.update("jax_enable_x64", True)'


class _ExceptionWithSolution(BaseException):
    def __init__(self, message: str, solution: Any) -> None:
        super().__init__(message, solution)
        self.solution = solution

    def __str__(self) -> str:
        return self.args[0]


class ConvergenceError(_ExceptionWithSolution, RuntimeError):
    """The tolerance was not met. `solution` is the best iterate, with its own error estimate."""


class Interrupted(_ExceptionWithSolution, KeyboardInterrupt):
    """Ctrl-C ended a solve. `solution` is the best iterate so far, with its own error estimate."""
