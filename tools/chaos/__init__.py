"""Injects faults into real training jobs. The tests use its parts too."""
