"""An indexer's choice of keys."""
