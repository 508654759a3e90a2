"""Each module here is a suite: its ``rows()`` yields the lines of one table."""
