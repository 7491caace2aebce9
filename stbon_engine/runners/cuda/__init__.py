"""The CUDA path: a step of fixed shapes, captured as a graph. Importing its parts needs Triton."""
