"""Learning rules, exploration and planning. States and actions are numbers here; no I/O."""
