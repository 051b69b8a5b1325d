"""What the backends share whose jobs run in pods."""
