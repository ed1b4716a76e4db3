"""Compressing a data set, comparing codecs on it, and looking into saved files."""
