"""The default learner: it fits a model of the dynamics, and plans on that model."""
