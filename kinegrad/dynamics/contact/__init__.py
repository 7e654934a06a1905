"""Contact: which geoms may touch, where they do, and the forces that follow."""
