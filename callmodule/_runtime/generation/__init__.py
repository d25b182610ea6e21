"""Generating text: a loop of schedule, run and collect, over sequences that each have a slot on the device."""
