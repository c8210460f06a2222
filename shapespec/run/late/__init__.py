"""Reaching the code that a job runs after its first steps, and saying what was not reached.

`rewriting` and `following` put probes into the job's code. With them `conditions` foresees the
next step at which a test changes sides, and `jumps` takes the running loop there: it moves the
loop's iterator (`iterators`), the job's counters (`state`) and its clock (`clock`). `blame` says
whether a later error may come from the skipped steps, `waiting` ends late code that idles,
`restart` starts the job again on its checkpoint, and `unreached` lists the rest.
"""
