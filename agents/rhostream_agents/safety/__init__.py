"""Action selection, the loss budget, and handling of outliers, missing rewards and divergence."""
