"""The checkpoint file: a tree of arrays and JSON values, written atomically. Private."""
