"""Policy data structures, their action distributions, and their serialization."""
