"""Values that broken sensors and their gateways report in place of a reading."""

from typing import Any

_REGISTER_LIMITS = (-32768, 32767, 65535)  # 16-bit limits, often scaled by 0.1 or 0.01
ERROR_CODES = frozenset(
    [
        -127,  # a disconnected 1-Wire thermometer
        *(-99.9, -999, -999.9, -9999, -99999, 9999, 99999),
        *(limit / divisor for limit in _REGISTER_LIMITS for divisor in (1, 10, 100)),
        *(-(2**31), 2**31 - 1, 2**32 - 1),
    ]
)
RELATIVE_MARGIN = 0.1


def is_near_range(code: Any, low: float, high: float) -> Any:
    """Return whether `code` is a plausible reading of a sensor that has read `low` to `high`.

    A power meter, for example, does pass through -127 and 9999. `code` may be an array.
    """
    margin = RELATIVE_MARGIN * abs(code)
    return (low - margin <= code) & (code <= high + margin)
