"""Found once `seqmix.compat.install()` has put this folder on the path."""

from seqmix.compat.importing import stand_in

stand_in(__name__)
