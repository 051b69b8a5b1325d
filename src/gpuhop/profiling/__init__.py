"""From a trace to where the time went, and from two traces to what changed."""
