"""`diagnose`, and the report that it returns."""

from bnnkit.report.report import Report, diagnose

__all__ = ["Report", "diagnose"]
