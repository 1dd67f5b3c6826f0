"""The loss that trains an indexer."""
