"""`torch.compile`: the real Dynamo and AOTAutograd trace each compiled call, and make no kernel.

Dynamo hooks into Python as it does on a GPU, so its cache, guards and limits are its own. It is
shown the job without our probes, patches and tensors. A function that it has traced whole then
runs as plain Python, like the rest of the job. One with a graph break runs as Dynamo has rewritten
it, since only that leads to what follows the break.
"""
