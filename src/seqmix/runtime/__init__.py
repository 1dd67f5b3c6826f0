"""What all operators share: registration, back-end choice, argument checks and packed batches."""
