"""Pages about one tenant, which its people and the staff can see."""
