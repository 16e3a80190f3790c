"""Where cohorts come from: the GDC and the simulator."""
