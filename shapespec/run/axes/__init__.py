"""What the axes of a forward pass mean, and which elements depend on which, for either framework.

An engine writes a pass down as a `graph`. `factors` follows each axis through it, `marks` follows
single elements, and `targets` finds the labels that repeat an input.
"""
