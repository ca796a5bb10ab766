"""The machine: files and locks, child processes, hardware, the hub and progress."""
