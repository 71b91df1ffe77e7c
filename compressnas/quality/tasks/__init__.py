"""The metric of each task that labels can speak of, with a bound on what a result loses of it."""
