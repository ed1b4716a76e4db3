"""Data sets, class splits and the stream of training batches."""
