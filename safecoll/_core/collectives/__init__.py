"""The safe calls, with the signatures of torch.distributed."""
