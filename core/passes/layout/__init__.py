"""Hold tensors of any rank in rank-4 tensors, and run a region's operators on those."""
