"""The parts of DreamerV3 that only training needs."""
