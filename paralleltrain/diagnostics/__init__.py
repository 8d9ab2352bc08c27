"""Advice, timings, summaries and plots. Timings come from workers; the rest is the driver's."""
