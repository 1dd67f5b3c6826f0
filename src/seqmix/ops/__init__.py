"""One folder per operator, each in the same form: see docs/architecture.md."""
