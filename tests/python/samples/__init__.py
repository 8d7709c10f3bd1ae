"""Models that the tests and the benchmarks share. benchmarks/samples is a link to this folder."""
