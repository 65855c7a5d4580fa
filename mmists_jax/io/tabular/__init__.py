"""Users' files to a `Table`, and tables to files."""
