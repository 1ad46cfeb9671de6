"""The CPU renderer's compiled code, whose entry is `loops.render_scene`.

It goes through a sample row by row, and takes a row in chunks of LANES pixels. A row's intermediate
values stay in the L1 cache, and each output byte is written to memory once.
"""
