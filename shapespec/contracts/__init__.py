"""Declared specs, and checking values against them."""
