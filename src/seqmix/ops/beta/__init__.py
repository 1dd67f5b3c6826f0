"""Beta from logits, as an operator of its own."""
