"""Leaving out the parts of a job that only repeat, and saying what a run has covered.

With the probes of `job`, `conditions` foresees the next step at which a test changes sides, and
`jumps` takes the running loop there. It moves the loop's iterator (`iterators`), the job's counters
(`state`) and its clock (`clock`). `repeats` leaves out turns of an inner loop. `doubts` records
what may be off after any skip, and `judge` says whether an error may come from that. `restart`
starts the job again on its checkpoint, and `unreached` lists the code that never ran.
"""
