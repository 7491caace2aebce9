"""One step's attention metadata, and the CPU and GPU kernels that read it."""
