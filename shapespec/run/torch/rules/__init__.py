"""What we know about single operators and functions, beyond what their meta kernels say."""
