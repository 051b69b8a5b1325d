"""This package turns a job's files into a table, a CSV file or an HTML page for `gpuhop report`."""
