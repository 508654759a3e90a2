"""The reference GPT on each side. Each run is a job of its own, which prints a line of JSON."""
