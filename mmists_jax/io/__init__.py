"""From files to a `Table`, and from tables to files."""
