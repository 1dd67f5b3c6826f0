"""Experiments that fit the constants in the back ends' `config` and `tiling` modules. Run them with scripts/fit."""
