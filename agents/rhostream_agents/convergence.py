"""Detection of whether a learner's rho has converged."""

import msgspec

from rhostream_agents.schemas import Schema

# The samples that must agree are the later half of all samples, within these limits.
MIN_SAMPLES = 10
MAX_SAMPLES = 50
RELATIVE_TOLERANCE = 0.02


class ConvergenceMonitor(Schema):
    samples: list[float]
    sample_count: int = msgspec.field(name="taken")  # including discarded samples

    def add_sample(self, rho: float | None) -> None:
        if rho is not None:
            self.sample_count += 1
            self.samples = [*self.samples, rho][-min(MAX_SAMPLES, (self.sample_count + 1) // 2) :]

    def has_converged(self, rho: float | None, td_error: float) -> bool:
        if rho is None or len(self.samples) < MIN_SAMPLES:
            return False
        # A tolerance that is relative only to rho would vanish near 0.
        scale = max(abs(rho), td_error / 10)
        return max(rho, *self.samples) - min(rho, *self.samples) <= RELATIVE_TOLERANCE * scale
