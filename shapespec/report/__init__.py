"""Findings, their codes, and the ways to show them."""
