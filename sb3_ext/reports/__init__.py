"""Runs, seed sets and studies as a page, figures and tables. It reads their logs and configs, and never a model."""

from sb3_ext.reports.contents import Report, report

__all__ = ["Report", "report"]
