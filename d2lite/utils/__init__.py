"""Helpers that know nothing of models. Import each from its own module."""
