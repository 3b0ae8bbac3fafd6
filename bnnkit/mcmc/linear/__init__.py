"""Nets that are linear in their weights: regressions, GLMs and heads on a fixed trunk."""
