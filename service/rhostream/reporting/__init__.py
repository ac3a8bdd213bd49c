"""Read-only views of an agent: its status, health, history and explanations."""
