"""What the client asks of the machine that holds a job folder. Runs on Python 3.6.

A transport calls these functions, in this process for a local job. They take and return only JSON values
and bytes.
"""
