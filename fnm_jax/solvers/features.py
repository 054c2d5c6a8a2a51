"""The check that a discretization has sampled every small feature of the data."""

from collections.abc import Sequence

import numpy as np

from fnm_jax.estimators.report import ErrorReport
from fnm_jax.problems.features.search import SmallFeature


def find_unsampled_feature(
    features: Sequence[SmallFeature], covered_features: Sequence[SmallFeature], point_count: int
) -> SmallFeature | None:
    """Return a feature that is not covered, and that `point_count` uniform points may miss."""
    uncovered = (feature for feature in features if feature not in covered_features)
    return next((feature for feature in uncovered if not feature.is_sampled_by(point_count)), None)


def invalidate_estimates(report: ErrorReport) -> ErrorReport:
    """Return `report` with relative error estimates of at least 1, which says that no digit is certain."""
    entries = [entry._replace(error_estimate=max(1.0, entry.error_estimate)) for entry in report.entries]
    return report._replace(entries=entries, errors=np.maximum(report.errors, report.centered_norm or np.inf))


def describe_unsampled_feature(feature: SmallFeature) -> str:
    """Return the cause of a failure that is due to `feature`."""
    return (
        f"{feature}, which falls between the points of this solve. In up to 3 dimensions, leave `method`, "
        "`dictionary` and `quadrature` to the library, which resolves compact features, and give a film as a "
        "region of a Piecewise. Otherwise use a finer `quadrature`."
    )
