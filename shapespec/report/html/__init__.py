"""A report as one page that needs no network."""

from shapespec.report.html.page import framed, page

__all__ = ["framed", "page"]
