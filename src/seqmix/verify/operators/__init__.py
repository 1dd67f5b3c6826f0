"""One module for each operator, named like its public function. Its `ENTRY` is a `seqmix.verify.registry.Entry`."""
