"""Other libraries' functions, under their names and signatures. Each only translates its arguments for seqmix."""
