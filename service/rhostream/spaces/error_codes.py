"""Detection of a sensor's error codes, which a valid reading can also equal."""

import numpy as np

from rhostream.spaces.fields import CountField, DeclaredField, ReadingField
from rhostream_agents.error_codes import ERROR_CODES, is_near_range
from rhostream_agents.transitions import Array


def is_in_declared_range(field: DeclaredField | None, raw: float) -> bool:
    """Return whether the declaration of `field` has a range, and `raw` is within it."""
    if isinstance(field, ReadingField):
        return field.bounds is not None and field.bounds[0] <= raw <= field.bounds[1]
    return field is not None and not isinstance(field, CountField)


def is_error_code(field: DeclaredField, raw: float, low: float, high: float) -> bool:
    """Return whether `raw` is an error code, given that other values span `low` to `high`."""
    is_candidate = raw in ERROR_CODES and isinstance(field, ReadingField)
    return is_candidate and not (is_in_declared_range(field, raw) or is_near_range(raw, low, high))


def mask_error_codes(field: DeclaredField, column: Array) -> Array:
    """Return `column` with NaN in place of each error code."""
    is_candidate = np.isin(column, list(ERROR_CODES))
    if not is_candidate.any():
        return column
    other_values = column[~is_candidate]
    low, high = np.nanmin(other_values, initial=np.inf), np.nanmax(other_values, initial=-np.inf)
    candidates = np.unique(column[is_candidate]).tolist()
    codes = [raw for raw in candidates if is_error_code(field, raw, low, high)]
    return np.where(np.isin(column, codes), np.nan, column)
