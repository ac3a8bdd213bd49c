"""The state of an agent, and how messages change it. This package does no I/O."""
