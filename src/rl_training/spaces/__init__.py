"""Translating between Gymnasium's spaces and the learners' numbers."""
