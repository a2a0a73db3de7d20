"""What every kernel shares: tiles, the epilogue, sums and launching."""
