"""Writing torch's forward passes down as the graph of `run/axes`."""
