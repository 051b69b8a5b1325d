"""Each feature is built on jobs, and jobs need none of them."""
