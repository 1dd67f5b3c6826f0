"""Attention whose keys an indexer picks.

transformers scores every pair of a query and a key, scatters the best into a mask, and attends densely. Here each of
those tensors is a `Deferred`, so the layers' own code still runs, and ends in `select_keys` and `sparse_attention`:

    counts    which tokens are real, and where packed sequences begin
    scores    the indexer's products, not yet multiplied
    picks     the picked keys, and the mask that is made of them
    entries   DeepSeek-V4's compressed entries, which join a window of tokens
    helpers   what stands in for transformers' functions between those
    indexers  the two indexers whose own code makes large tensors at once
"""
