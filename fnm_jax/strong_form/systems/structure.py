"""What the analysis of a system finds, and its collocation equations depend on."""

from typing import NamedTuple

import numpy as np

from fnm_jax.forms.stability import Stability
from fnm_jax.strong_form.systems.null_space import NullModes


class SystemStructure(NamedTuple):
    """The properties of a system that do not depend on the iterate.

    Attributes:
        component_orders: the highest derivative of each component in the interior equations.
        is_linear: whether the equations and the conditions are affine in u.
        null_modes: the affine functions that they do not determine, or None.
        initial_values: for each component, the constant from which Newton's method starts.
        wavenumbers: a sample of the wavenumbers of the homogeneous equation, if it has oscillating solutions.
        stability: the distance of a linear operator from singularity.
    """

    component_orders: np.ndarray
    is_linear: bool
    null_modes: NullModes | None = None
    initial_values: np.ndarray | None = None
    wavenumbers: np.ndarray | None = None
    stability: Stability = Stability(1.0, 1.0)

    def select_dirichlet(self, is_essential: np.ndarray) -> np.ndarray:
        """Return the points at which every component of the highest order is prescribed.

        `is_essential` has shape (components, points).
        """
        return is_essential[self.component_orders == self.component_orders.max()].all(axis=0)
