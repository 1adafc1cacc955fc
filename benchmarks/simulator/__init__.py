"""Many workers in one process, on a virtual clock, so that a seeded run repeats exactly.

`world.py` runs the product's own optimizer, client and center. `lockstep.py` and `in_turn.py` are the paper's two
idealised orders of exchange, with the product's optimizer and no protocol.
"""
