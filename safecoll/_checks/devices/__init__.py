"""Ranks that share a GPU, or have a CUDA context on another rank's."""
