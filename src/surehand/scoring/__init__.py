"""Private. `surehand predict`, which scores a file on a worker pool.

`run` joins the parts. `inputs` reads the rows, `items` makes an item of each, `scorer` gets their
answers through `submitter`, and `checkpoint` keeps those on disk. `outputs` then writes a table, if
one is wanted.
"""
