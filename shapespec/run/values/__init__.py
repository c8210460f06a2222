"""Drawing values that a dry run does not know, in the same way for torch and JAX.

An unknown array remembers the cheap operations that made it, back to heavy ones such as a matmul
with a weight. The results of those are its *sources*. When the job needs a value, the sources are
filled with seeded numbers, the cheap operations are replayed on real kernels, and every result is
kept. So all that the job sees agrees: top-k indices are distinct, and counts add up.

`graph` is that record, `fills` makes the numbers and `draws` chooses among them. `extremes` tries
rare draws in copies of the run, and `retries` starts a job again that a drawn score has stopped.
"""
