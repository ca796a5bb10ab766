"""Several ranks: the launcher, process groups, the feature exchange, the watchdog and signals."""
