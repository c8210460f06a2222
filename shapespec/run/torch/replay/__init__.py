"""Work of torch's own that has been traced once, and of which only the effects are repeated."""
