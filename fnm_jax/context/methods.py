"""The greedy algorithms that the argument `method` of `solve` selects."""

from fnm_jax.inputs import arguments

MAX_RELAXED_NEURONS = 2**16


class OrthogonalGreedy:
    """The orthogonal greedy algorithm: add the best neurons, then solve for all coefficients.

    Args:
        refine: whether variable projection moves the selected neurons. None applies it where it pays.
        selection: "energy" (the default) ranks candidates by their drop in the objective, and "correlation"
            by their inner product with the residual, as in the textbook algorithm.
        form: "weak" for the Galerkin form, or "residual" for least-squares collocation of the strong form.
            None chooses from the data.
    """

    def __init__(
        self, refine: bool | None = None, selection: str | None = None, form: str | None = None
    ) -> None:
        self.refine = (
            None if refine is None else bool(arguments.validate_choice("refine", refine, (None, True, False)))
        )
        self.selection = arguments.validate_choice("selection", selection, (None, "energy", "correlation"))
        self.form = arguments.validate_choice("form", form, (None, "weak", "residual"))

    @property
    def by_energy(self) -> bool:
        return self.selection != "correlation"

    def __repr__(self) -> str:
        return f"OrthogonalGreedy(refine={self.refine}, selection={self.selection!r}, form={self.form!r})"


class RelaxedGreedy:
    """uₖ = (1 − sₖ)uₖ₋₁ − M sₖ gₖ, with sₖ = min(1, 2/k) and gₖ the element best aligned with the gradient.

    The coefficients' ℓ¹ norm never exceeds `bound`, which is M. None raises M until the energy stops falling.
    """

    def __init__(self, bound: float | None = None) -> None:
        self.bound = None if bound is None else arguments.validate_positive("bound", bound)

    def __repr__(self) -> str:
        return f"RelaxedGreedy(bound={self.bound})"


Method = OrthogonalGreedy | RelaxedGreedy
