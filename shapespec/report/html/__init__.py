"""A report as one page that needs no network."""

from shapespec.report.html.page import page

__all__ = ["page"]
