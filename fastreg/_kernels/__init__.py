"""Building and loading the kernels, and choosing a back end for each device."""
