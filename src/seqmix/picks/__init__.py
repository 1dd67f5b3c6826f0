"""What the operators of indexed attention share: which keys a query may pick, and the list of those that it did.

`spans` says where each query's sequence lies and how many of its keys the query sees. `listing` turns a query's indices
into a *key list*: the rows of the keys that it attends to, ascending and each once. So no attention kernel knows of
blocks, causality, packing or pages.
"""
