"""The benchmark behind `seqmix bench`."""
