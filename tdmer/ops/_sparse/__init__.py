"""The SparseTucker stream: its format, its tables and its torch twin."""
