"""The direct path: calls into libnccl, and the deadline that takes the place of torch's timeout."""
