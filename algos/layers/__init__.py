"""Building blocks of the networks, with the kernels that differ between execution modes. Not public."""
