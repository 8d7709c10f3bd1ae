"""Run a suite of cases on test targets, each in a process that may die, and report the outcome."""
