"""Who is in each step, and each request's state. It knows no tensors."""
