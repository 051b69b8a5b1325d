"""Run a GPU job, or a sweep of thousands, on the compute you have.

The command is the public interface. The sub-packages are private and change without notice.
"""

__version__ = "0.1.0"
