"""LoD, MixVector and Tensor, and the copies between places."""
