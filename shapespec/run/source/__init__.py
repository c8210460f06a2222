"""What the source says about a value that is being read.

`int(x)` and `bool(x)` return plain Python objects that can't be followed, so we look at the code.
"""
