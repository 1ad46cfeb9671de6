"""What the benchmarks share: their options, inputs, timing loop, peers and tables."""
