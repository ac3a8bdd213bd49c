"""Import of a log of past decisions: parsing, analysis, and upload to a running agent."""
