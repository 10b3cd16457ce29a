"""Attention over keys and values that are stored in pages, after appending any new ones.

Besides attention's inputs, a call has those of `page_table`. They hold raw addresses, so the operation is not in
`OPERATIONS` and no request can name it.
"""
